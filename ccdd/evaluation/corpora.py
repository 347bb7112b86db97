"""The zero-shot table: its corpora, read as the code of MDLM (Sahoo et al., 2024) reads them, and its files."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ccdd.common.errors import UserError, first_line, require
from ccdd.common.storage import fingerprint
from ccdd.data.corpus import Corpus, Example, Record, Source, SplitName
from ccdd.data.prepare import prepare
from ccdd.data.sources.build import make_source
from ccdd.data.store import SPANS, Split
from ccdd.evaluation import tables
from ccdd.evaluation.job import Job, Run
from ccdd.models.model import Model

Rules = list[tuple[str, str]]  # regular expressions and their replacements, in the order in which they are applied


def _closed_up(marks: str) -> Rules:
    return [(f" {re.escape(mark)} ", f"{mark} ") for mark in marks]


WIKITEXT: Rules = [
    ("s '", "s'"),
    *((f" @{re.escape(mark)}@ ", mark) for mark in "-,."),
    *_closed_up(":;.!?,"),
    *((rf"\{a}\s*([^\{b}]*?)\s*\{b}", rf"{a}\1{b}") for a, b in ("()", "[]", "{}", '""', "''")),
    *((" ".join("=" * count), "=" * count) for count in (4, 3, 2)),
    *{" ° ": "°", " \n": "\n", "\n ": "\n", " N ": " 1 ", " 's": "'s"}.items(),
]
LM1B: Rules = [
    (r"(https?) : / / ", r"\1://"),
    (r" '(?=\w)", "'"),
    (r" (\w+) \. ", r" \1. "),
    (r" (\w+) \.$", r" \1."),
    *_closed_up("?"),
    (r" \?$", "?"),
    *_closed_up("!"),
    (" !$", "!"),
    *_closed_up(",:;"),
    (" / ", "/"),
    *((rf"\{a} ([^\{a}\{b}]+) \{b}", rf"{a}\1{b}") for a, b in ('""', "''", "()", "[]")),
    (r"([$£]) ", r"\1"),
]
PTB: Rules = [
    *{" 's": "'s", "s ' ": "s' ", " n't": "n't", " \n ": "\n", r"\\/": "/"}.items(),
    ("(?<= )N(?= )", "1"),
    (r"([$#]) 1", r"\g<1>1"),
    ("<unk>", "?"),
]
LAMBADA: Rules = [("[“”]", '"'), (r"\s+\Z", ""), (r"\A\s*", "\n")]


class Usual(NamedTuple):
    name: str  # on the hub
    config: str | None
    split: str
    column: str
    rules: Rules
    revision: str | None = None


USUAL = {
    "ptb": Usual("ptb-text-only/ptb_text_only", None, "validation", "sentence", PTB, "refs/convert/parquet"),
    "wikitext": Usual("Salesforce/wikitext", "wikitext-103-raw-v1", "validation", "text", WIKITEXT),
    "lm1b": Usual("dvruette/lm1b", None, "test", "text", LM1B),
    "lambada": Usual("EleutherAI/lambada_openai", "default", "test", "text", LAMBADA),
    "ag_news": Usual("fancyzhx/ag_news", None, "test", "text", []),
    "pubmed": Usual("ccdv/pubmed-summarization", "document", "validation", "article", WIKITEXT + LM1B),
    "arxiv": Usual("ccdv/arxiv-summarization", "document", "validation", "article", WIKITEXT + LM1B),
}


def detokenized(text: str, rules: Rules) -> str:
    for pattern, replacement in rules:
        text = re.sub(pattern, replacement, text)
    return text


@dataclass
class _Detokenized(Source):
    """Unlike `data=hub`, it keeps blank rows and final line breaks, which published perplexities count."""

    usual: Usual
    files: Corpus  # of `data=hub`, which knows when the text has changed
    layout = "packed"

    def _records(self) -> Iterator[Record]:
        from datasets import load_dataset

        name, config, split, column, rules, revision = self.usual
        try:
            for row in load_dataset(name, config, split=split, revision=revision, streaming=True):
                require(column in row, f"{name} has no column {column!r}. It has: {', '.join(row)}.")
                yield Record(detokenized(row[column] or "", rules))
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot read {self.files.description}: {first_line(error)}") from error

    def corpus(self, split: SplitName, seq_len: int, cache: Path) -> Corpus:
        return Corpus(self.files.description, [self.files.identity, self.usual.rules], self._records)


class _Wrapped(Split):
    """A split's whole rows, each between two end-of-text tokens that are scored with it."""

    def __init__(self, inner: Split, end: int) -> None:
        rows, length = inner.info["tokens"] // inner.seq_len, inner.seq_len + 2
        require(rows, f"{inner.info['source']} is shorter than one row of {length} tokens.")
        info = inner.info | {"seq_len": length, "rows": rows, "tokens": rows * length, "wrapped": True}
        super().__init__(fingerprint(inner.key, "wrapped"), info)
        self.inner, self.end = inner, end

    def read(self, file: str, rows: np.ndarray) -> np.ndarray:
        own = self.inner.read(file, rows)
        return own + np.array([0, 2, 0]) if file == SPANS else np.pad(own, ((0, 0), (1, 1)), constant_values=self.end)

    def read_examples(self) -> list[Example]:
        return []


def find_corpus(job: Job, name: str, folder: str | None) -> Callable[[Model], Split]:
    """One of the usual seven, or else the user's files. A corpus that cannot be found is refused here.

    The result gives a model's rows: from the cache, unless no earlier model had its tokenizer and row length.
    """
    if name not in USUAL:
        require(
            Path(name).expanduser().exists() or re.search(r"[*?\[]", name),
            f"task.corpora names {name}, which is neither a file nor one of {', '.join(USUAL)}.",
        )
        data = make_source((job.data.settings() if job.data else {"kind": "text"}) | {"valid": name})
        data.corpus("valid", 1, job.cache)
        return lambda model: replace(job, data=data).held_out(model)[1]
    usual = USUAL[name]
    if folder:
        copy = Path(folder, name).expanduser().absolute()
        require(copy.is_dir(), f"There is no folder {copy}. Put the {usual.split} split of {usual.name} there.")
        usual = usual._replace(name=str(copy), config=None, revision=None)
    place = {"name": usual.name, "config": usual.config, "revision": usual.revision, "valid_split": usual.split}
    try:
        hub = make_source({"kind": "hub", "column": usual.column, "chat": False, **place})
        source = _Detokenized(usual, hub.corpus("valid", 1, job.cache))
    except UserError as error:
        fix = f"task.folder=FOLDER reads the {usual.split} split of {name} from a copy in FOLDER/{name}."
        raise UserError(f"{first_line(error).partition(' Set data.')[0]}\n{fix}") from error

    def rows(model: Model) -> Split:
        inner = prepare(source, "valid", model.spec.tokenizer, job.row_length(model) - 2, job.cache)
        return _Wrapped(inner, model.spec.tokenizer.eos_id)

    return rows


def write_zero_shot(job: Job, runs: list[Run]) -> None:
    cell = partial(tables.cell, name="ppl_bound", form=".2f")
    rows = [[run["label"], *map(cell, run["corpora"].values())] for run in runs]
    table = tables.Table("Zero-shot ppl_bound, with its 95% interval", ["model", *runs[0]["corpora"]], rows)
    tables.print_table(table.title, ["model", *tables.short_paths(table.header[1:])], rows)
    tables.write_markdown(job.new_file("zero_shot.md"), table)
    tables.write_latex(job.new_file("zero_shot.tex"), [table])
    figures = ("ppl_bound", "ppl_bound_ci", "ppl_bound_stderr", "bits_per_byte", "tokens")
    lines = (
        {"checkpoint": run["checkpoint"], "label": run["label"], "corpus": name}
        | {key: one.get(key) for key in figures}
        for run in runs
        for name, one in run["corpora"].items()
    )
    tables.write_csv(job.new_file("zero_shot.csv"), lines)

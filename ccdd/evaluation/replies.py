"""`task=replies`: the bound on held-out replies, and how many generated ones match them. No encoder is loaded."""

import logging
import math
import re
import unicodedata
from dataclasses import asdict, replace
from statistics import fmean
from typing import NamedTuple

import torch
from torchmetrics.functional.text import rouge_score, sacre_bleu_score
from torchmetrics.text import CHRFScore

from ccdd.common.errors import require
from ccdd.common.registry import register
from ccdd.data.loaders import sampled
from ccdd.data.store import Split, lost_text
from ccdd.evaluation.job import Job, Run
from ccdd.evaluation.quality import entries, proportion
from ccdd.evaluation.settings import RepliesSettings
from ccdd.evaluation.tables import show
from ccdd.formats.loading import open_model
from ccdd.models.likelihood import GROUPS, NatsPerToken
from ccdd.models.model import Model
from ccdd.models.prompts import NEXT_TURN
from ccdd.models.scoring import Continuation, continuation_nats
from ccdd.models.spec import ModelSpec
from ccdd.puzzles.spelling import Spelling
from ccdd.sampling.canvas import Canvas, Given

log = logging.getLogger(__name__)
LAYOUTS = ("chat", "pairs")
ROUGE = ("rouge1", "rouge2", "rougeL")  # not rougeLsum, which downloads a sentence splitter
UNSPACED = re.compile("[\u0e00-\u0eff\u3000-\u30ff\u3400-\u9fff]")  # Thai, Lao, Japanese and Chinese: a word each


class Exchange(NamedTuple):
    """A held-out row, in its parts."""

    prompt: list[int]  # after any special tokens that the model expects first
    reply: list[int]
    ending: list[int]  # the end token, and those that fill the row
    closing: list[int]  # special tokens that the model expects last
    text_bytes: int


def exchanges(split: Split, spec: ModelSpec, limit: int | None, seed: int) -> list[Exchange]:
    batch, framing = split.batch(sampled(len(split), limit, seed)), spec.framing_of(split.info["layout"])
    found = []
    for row, scored, size in zip(batch.tokens, batch.scored, batch.text_bytes.tolist(), strict=True):
        prompt, rest = framing.prefix(first_is_given=True) + row[~scored].tolist(), row[scored].tolist()
        end = next((place for place, token in enumerate(rest) if token in spec.tokenizer.ends), len(rest))
        found.append(Exchange(prompt, rest[:end], rest[end:], list(framing.after), size))
    return found


def until_it_stops(one: Exchange, spec: ModelSpec) -> Continuation:
    """With all that the sampler writes before it knows that the reply has ended. Less would give the length away."""
    end = len(one.prompt) + len(one.reply)
    count = spec.method.written_length(end, end + len(one.ending)) - end
    return Continuation(one.prompt, one.reply + one.ending[:count], one.closing)


def given_its_length(one: Exchange, spec: ModelSpec) -> Continuation:
    """The ending is shown. Only a model that was trained on filled rows is shown their filling."""
    ending = until_it_stops(one, spec).wanted[len(one.reply) :]
    return Continuation(one.prompt, one.reply, (ending if spec.fills_rows else ending[:1]) + one.closing)


def answer_in(text: str, pattern: str | None) -> str | None:
    """What has to agree, without the spaces around it. None if the pattern finds nothing."""
    if pattern is None:
        return text.strip()
    matches = list(re.finditer(pattern, text))
    return matches[-1][matches[-1].lastindex or 0].strip() if matches else None


def _plain_words(text: str) -> str:
    """As ROUGE's authors normalize English, for any alphabet: in lower case, with only letters and digits."""
    return "".join(one if unicodedata.category(one)[0] in "LMN" else " " for one in text.lower())


def overlap(replies: list[str], references: list[str]) -> dict[str, float]:
    """BLEU and chrF of all the replies together, and the mean of their ROUGE F-measures. Each is from 0 to 1."""
    written, wanted = ([UNSPACED.sub(r" \g<0> ", text) for text in texts] for texts in (replies, references))
    rouge = rouge_score(written, wanted, normalizer=_plain_words, rouge_keys=ROUGE)
    chrf, characters = CHRFScore(n_word_order=0), ["".join(text.split()) for text in references]
    chrf.update(["".join(text.split()) for text in replies], [[text] for text in characters])
    for n in range(1, chrf.n_char_order + 1):  # torchmetrics forgets the reference of a reply that matches nothing
        getattr(chrf, f"total_target_char_{n}_grams").fill_(sum(max(len(text) - n + 1, 0) for text in characters))
    figures: Run = {"bleu": sacre_bleu_score(written, [[text] for text in wanted]), "chrf": chrf.compute()}
    return {name: float(value) for name, value in (figures | {key: rouge[f"{key}_fmeasure"] for key in ROUGE}).items()}


def on_the_tuned_models_rows(job: Job) -> tuple[Job, int | None]:
    """Without `data=`, all get the data of the last checkpoint that was trained on replies. Also returns its window."""
    own = replace(job, seq_len=None)
    for location in reversed(job.checkpoints.values()):
        if location.kind in ("ckpt", "ccdd"):
            model = open_model(location, job.loading, job.chat)
            if model.spec.layout in LAYOUTS:
                own.held_out(model)  # warns if that text has changed
                return replace(job, data=job.source(model), inherits_layout=False), own.row_length(model)
    require(job.data, "No checkpoint here was trained on replies. Give some, such as data=text data.valid=chats.jsonl.")
    return job, None


def _mean(job: Job, model: Model, draws: int, items: list[Continuation], tokens: list[int], sizes: list[int]) -> Run:
    with model.inference():
        nats = continuation_nats(model, items, draws, job.seed, job.batch_size, False)
    metric, group = NatsPerToken(), torch.arange(len(items)) * GROUPS // len(items)  # a chat's turns stay together
    metric.update(torch.tensor(nats, dtype=torch.float64), torch.tensor(tokens), torch.tensor(sizes), group)
    return {name: float(value) for name, value in metric.compute().items()}


def _bounds(job: Job, model: Model, draws: int, rows: list[Exchange]) -> Run:
    spec, sizes = model.spec, [one.text_bytes for one in rows]
    tokens = [len(one.reply) + len(one.ending[:1]) for one in rows]
    run: Run = {"tokens": sum(tokens)}
    if "ppl_bound" not in spec.method.figures:
        return run
    if spec.never_dropped_latent:
        model.warn(f"{model.path} was trained with p_drop=0. Its bound holds, but it scores an untrained branch.")
    whole = _mean(job, model, draws, [until_it_stops(one, spec) for one in rows], tokens, sizes)
    run |= {"nll_bound": whole["nats"], "nll_bound_stderr": whole["stderr"], "bits_per_byte": whole["bits_per_byte"]}
    if spec.method.pass_length(spec.seq_len) > 1:
        items = [given_its_length(one, spec) for one in rows]
        given = _mean(job, model, draws, items, [len(one.reply) for one in rows], sizes)
        run |= {"nll_given_length": given["nats"], "nll_given_length_stderr": given["stderr"]}
    return run


def _matches(job: Job, model: Model, settings: RepliesSettings, rows: list[Exchange], stop: str) -> Run:
    tokenizer, canvases, lines = model.spec.tokenizer, [], []
    references = [tokenizer.decode(one.reply) for one in rows]
    answers = [answer_in(text, settings.pattern) for text in references]
    require(
        None not in answers,
        f"task.pattern finds nothing in {answers.count(None)} of {len(rows)} held-out replies. "
        "Give one that matches them all, or leave it out.",
    )
    for one in rows:  # its room is the rest of the row, which says nothing of the reference
        room = [tokenizer.mask_id] * (len(one.reply) + len(one.ending))
        tokens = [*one.prompt, *room[: settings.new_tokens], *one.closing]
        canvases.append(Canvas(tokens, [Given(0, len(one.prompt), "")], len(one.closing), is_reply=True, stop=stop))
    sampler = model.sampler(**settings.sampler)
    samples = model.sample(canvases, sampler, job.seed, job.batch_size, progress=True)
    for one, sample, text, answer in zip(rows, samples, references, answers, strict=True):
        # A pair may fill its row, and then has no end token to write.
        cut = not sample.ended and (bool(one.ending) or len(one.reply) > (settings.new_tokens or len(one.reply)))
        line = {"prompt": tokenizer.decode(one.prompt), "reply": sample.text, "reference": text}
        lines.append(line | {"match": not cut and answer_in(sample.text, settings.pattern) == answer, "cut_off": cut})
    job.record("replies.jsonl", lines)
    hits, cut_off = (sum(bool(line[key]) for line in lines) for key in ("match", "cut_off"))
    figures = entries(exact_match=proportion(hits, len(lines))) | overlap([s.text for s in samples], references)
    return figures | {"cut_off": cut_off, "nfe": fmean(sample.nfe for sample in samples), "sampler": asdict(sampler)}


def _measure(job: Job, model: Model, settings: RepliesSettings, row_length: int | None) -> Run:
    require(not isinstance(model.spec.tokenizer, Spelling), f"{model.path} writes into a fixed grid. Use task=puzzles.")
    spec, shape = model.spec, model.spec.architecture
    most = shape.base.window if shape.base else shape.learned_positions or math.inf
    if row_length and not spec.variable_length and spec.seq_len < row_length <= most:  # as at the fine-tune's start
        model.warn(f"{model.path} was trained on rows of {spec.seq_len} tokens, and is now given {row_length}.")
        spec = model.spec = replace(spec, seq_len=row_length)
    length = job.seq_len or (row_length and min(row_length, spec.seq_len))
    _, split = replace(job, seq_len=length if spec.variable_length else None).held_out(model)
    layout = split.info["layout"]
    require(
        layout in LAYOUTS,
        f"{split.info['source']} holds plain text, and no replies. Give chats, or name two columns with "
        "data.prompt_column and data.response_column. task=perplexity scores plain text.",
    )
    if layout == "chat":
        spec.tokenizer.stop_at_end_of_turn()
    if reason := lost_text(split.info):
        model.warn(reason)
    rows = exchanges(split, spec, settings.limit, job.seed)
    asked = [rows[place] for place in sorted(sampled(len(rows), settings.generated, job.seed))]
    stop = NEXT_TURN if layout == "chat" and spec.layout != "chat" and spec.tokenizer.chat.is_plain else ""
    matches = _matches(job, model, settings, asked, stop) if asked else {}
    counts = {"replies": len(rows), "generated": len(asked), "chat": layout == "chat", "data": split.info}
    lost = {"bits_per_byte": None, "no_bits_per_byte": reason} if reason else {}
    sizes = {"sizes": tuple(one.text_bytes for one in rows)}
    return _bounds(job, model, settings.draws, rows) | lost | matches | counts | sizes


@register("task", "replies")
def evaluate(job: Job, settings: RepliesSettings) -> list[Run]:
    job = replace(job, chat=False)  # the rows hold the template already
    shared, row_length = on_the_tuned_models_rows(job)
    runs = [entry | _measure(shared, model, settings, row_length) for model, entry in job.models()]
    if len({run.pop("sizes") for run in runs}) > 1:
        log.warning("Different replies fit these models' rows, so their figures do not compare. Give shorter chats.")
    title = f"The replies of {runs[0]['data']['source']}: nats a token ± standard error"
    show(title, runs, "checkpoint", "replies", "nll_bound", "nll_given_length", "bits_per_byte")
    title = "Generated replies, with a 95% interval. One that is cut off never matches"
    generated = [run for run in runs if run["generated"]]
    show(title, generated, "checkpoint", "generated", "cut_off", "exact_match", "bleu", "chrf", *ROUGE)
    return runs

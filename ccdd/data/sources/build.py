"""From the `data` options to a source, or with `data.weights` to a mixture of sources."""

import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from ccdd.common.errors import UserError, require
from ccdd.common.options import get, validated
from ccdd.common.registry import subclass
from ccdd.data.corpus import Corpus, Layout, Source, SplitName
from ccdd.data.sources.files import WILDCARD, suffix_of
from ccdd.data.sources.text import ShardedSource

OF_THE_WHOLE = ("train", "valid", "weights")


def source_class(kind: Any) -> type[Source]:
    return subclass("source", kind, Source, "data.kind")  # type: ignore[type-abstract]


def make_source(settings: dict[str, Any]) -> Source:
    """Check the settings and build their source. Reads no data, and imports neither torch nor Hugging Face's code."""
    values = dict(settings)
    kind = values.pop("kind", None)
    source = validated(source_class(kind), values, "data.")
    if kind == "text" and (whole := source.settings())["weights"] is not None:
        return Mixture(whole, [make_source(entry) for entry in entries(whole)])
    return source


def entries(whole: dict[str, Any]) -> list[dict[str, Any]]:
    """The settings of each source, from those of `data=text`. What an entry leaves out is as the whole has it."""
    train, valid, weights = ([whole[key]] if isinstance(whole[key], str) else whole[key] for key in OF_THE_WHOLE)
    require(
        len(weights) == len(train or ()),
        f"data.weights has {len(weights)} weight(s), but data.train lists {len(train or ())} source(s). "
        "Give one weight for each, or set data.weights=null.",
    )
    require(any(weights), "data.weights are all 0. Give at least one source a share of the tokens.")
    require(
        valid is None or len(valid) == len(train),
        f"data.valid lists {len(valid or ())} path(s), but each of the {len(train)} sources of a mixture has its own "
        "held-out text. Give one path for each, or leave it out.",
    )
    for_files = {key: value for key, value in whole.items() if key not in OF_THE_WHOLE}
    for_hub = {option.name: whole[option.name] for option in fields(ShardedSource)} | {"kind": "hub"}
    settings = []
    for entry, held_out in zip(train, valid or [None] * len(train), strict=True):
        own: dict[str, Any] = {"train": entry} if isinstance(entry, str) else entry
        if isinstance(entry, str) and suffix_of(Path(entry)) == ".txt" and whole["format"] is None:
            own["column"] = None  # which is for the tables among the sources
        require(
            (own.get("train") or own.get("name")) and not own.keys() & {"weights", "streaming"},
            f"data.train cannot hold {entry}. An entry names its files as `train` or a hub data set as `name`, and "
            "data.weights and data.streaming are set for the whole mixture.",
        )
        settings.append((for_hub if "name" in own else for_files) | ({"valid": held_out} if held_out else {}) | own)
    return settings


def _name(settings: dict[str, Any]) -> str:
    """That of the hub data set, the file, or the folder of a glob."""
    given = settings.get("name") or settings["train"]
    path = Path(given if isinstance(given, str) else given[0])
    plain = next(part for part in reversed(path.parts) if not WILDCARD.search(part))
    return re.sub(r"\W+", "_", f"{plain.partition('.')[0]} {settings.get('config') or ''}").strip("_") or "source"


class Mixture(Source):
    """Its sources are prepared apart, so that no weight bears on anything in the cache."""

    kind = "text"

    def __init__(self, whole: dict[str, Any], sources: list[Source]) -> None:
        self._whole, self.streaming = whole, whole["streaming"]
        self.shares = [weight / sum(whole["weights"]) for weight in whole["weights"]]
        names = [_name(source.settings()) for source in sources]
        unique = (name if names.count(name) == 1 else f"{name}-{number}" for number, name in enumerate(names, 1))
        self.parts = dict(zip(unique, sources, strict=True))

    @property
    def layout(self) -> Layout:
        return self.sources[0].layout

    def settings(self) -> dict[str, Any]:
        train = self._whole["train"]
        found = [
            entry if isinstance(entry, str) else {key: source.settings()[key] for key in entry}
            for entry, source in zip([train] if isinstance(train, str) else train, self.sources, strict=True)
        ]
        return self._whole | {"train": found}

    def require_compatible(self, cache: Path) -> None:
        """Refuse sources of which one trains on another's held-out text, or whose rows are laid out differently."""
        if pair := _trained_and_scored(self, self, cache):
            raise UserError(
                f"The source {pair[0].describe('train')} holds text that {pair[1].describe('train')} would score as "
                "held out. Give the sources of a mixture different files."
            )
        names = {source.layout: name for name, source in self.parts.items()}
        found = " and ".join(f"{name} is {layout}" for layout, name in names.items())
        require(len(names) == 1, f"The sources of a mixture need one layout, but {found}. Leave out one kind.")

    def corpus(self, split: SplitName, seq_len: int, cache: Path) -> Corpus:
        corpora = [source.corpus(split, seq_len, cache) for source in self.sources]
        return Corpus(
            ", ".join(corpus.description for corpus in corpora),
            [corpus.identity for corpus in corpora],
            lambda: (record for corpus in corpora for record in corpus.records()),
        )


def _trained_and_scored(training: Source, scoring: Source, cache: Path) -> tuple[ShardedSource, ...]:
    """Two different sources of which the first trains on text that the second holds out, if there are any."""
    theirs, ours = ([one for one in side.sources if isinstance(one, ShardedSource)] for side in (training, scoring))
    names, trained = {getattr(source, "name", None) for source in ours}, defaultdict(list)
    for source in theirs:
        with suppress(UserError):  # its files may be gone
            for shard in source.shards("train", cache) if getattr(source, "name", None) in names else ():
                trained[shard.content(whole=False)].append((source, shard))
    for source in ours:
        for shard in source.shards("valid", cache):
            for other, seen in trained[shard.content(whole=False)]:
                if other is not source and shard.overlaps(seen):
                    return other, source
    return ()


def require_unseen(source: Source, runs: Iterable[dict[str, Any]], cache: Path) -> None:
    """Refuse held-out text that a model was trained on. `runs` are the settings of those that made it."""
    for data in (run["data"] for run in runs if get(run, "data.kind") in ("text", "hub")):
        if pair := _trained_and_scored(make_source(data), source, cache):
            less = "" if pair[0].has_validation else f", or hold out no more than its data.holdout={pair[0].holdout}"
            raise UserError(
                f"The checkpoint was trained on text of {pair[0].describe('train')} that this run would score as held "
                f"out. Give validation data that it has not seen{less}."
            )

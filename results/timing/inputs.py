"""Seeded text in invented words, whose frequencies follow Zipf's law."""

import json
from collections.abc import Iterable
from itertools import accumulate, product
from pathlib import Path
from random import Random

SYLLABLES = [consonant + vowel for consonant in "bdfgklmprstvz" for vowel in "aeiou"]
WORDS = [*SYLLABLES, *map("".join, product(SYLLABLES, repeat=2))]
FREQUENCIES = list(accumulate(1 / rank for rank in range(1, len(WORDS) + 1)))
BENCHMARK = {
    "task": "choices",
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": "labelled.jsonl"}},
    "test_split": "test",
    "output_type": "multiple_choice",
    "doc_to_text": "text",
    "doc_to_choice": ["yes", "no"],
    "doc_to_target": "label",
    "metric_list": [{"metric": "acc"}],
}


def texts(seed: str, count: int, words: int) -> list[str]:
    random = Random(seed)
    return [" ".join(random.choices(WORDS, cum_weights=FREQUENCIES, k=words)) for _ in range(count)]


def _write(file: Path, lines: Iterable[object]) -> None:
    file.write_text("".join(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in lines))


def write_inputs(folder: Path) -> None:
    """The files of which a feature takes as much as it needs. Answers are by chance, so a model gets some right."""
    for split, count in (("train", 2000), ("valid", 2000)):
        _write(folder / f"{split}.txt", texts(split, count, 40))
    prompts, labels = texts("prompts", 2000, 6), Random(0).choices(["yes", "no"], k=2000)
    rows = list(zip(prompts, labels, texts("replies", 2000, 8), strict=True))
    _write(folder / "labelled.jsonl", ({"text": text, "label": label} for text, label, _ in rows))
    _write(folder / "problems.jsonl", ({"prompt": text, "answer": label} for text, label, _ in rows))
    turns = (zip(("user", "assistant"), (text, f"{label} {rest}"), strict=True) for text, label, rest in rows)
    _write(folder / "chats.jsonl", ({"messages": [{"role": r, "content": c} for r, c in chat]} for chat in turns))
    (folder / "tasks").mkdir()
    _write(folder / "tasks/choices.yaml", [BENCHMARK])

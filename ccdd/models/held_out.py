"""Held-out rows in the form of samples, to start from or to compare with."""

from itertools import takewhile

import numpy as np

from ccdd.data.store import Batch, Split
from ccdd.data.tokenizers.tokenizer import Tokenizer
from ccdd.models.generate import Sample
from ccdd.models.prompts import puzzle_canvases
from ccdd.puzzles.spelling import Spelling
from ccdd.sampling.canvas import Canvas, Given


def spread(total: int, count: int) -> np.ndarray:
    """Up to `count` different numbers below `total`, evenly spaced."""
    count = min(count, total)
    return np.arange(count) * total // max(count, 1)


def answer_tokens(split: Split, tokenizer: Tokenizer, rows: np.ndarray) -> list[list[int]]:
    """What a model would have to write of each row: its tokens after any prompt, and before any filling."""
    if not len(rows):
        return []
    batch, packed = split.batch(rows), split.info["layout"] == "packed"
    answers = (row[scored].tolist() for row, scored in zip(batch.tokens, batch.scored, strict=True))
    return [ids if packed else list(takewhile(lambda token: token not in tokenizer.ends, ids)) for ids in answers]


def held_out_samples(split: Split, tokenizer: Tokenizer, count: int) -> list[Sample]:
    """Up to `count` rows, spread over the split. Each canvas holds the row's prompt, if it has one."""
    return samples_of(split.batch(spread(len(split), count)), tokenizer, split.info["layout"])


def samples_of(batch: Batch, tokenizer: Tokenizer, layout: str) -> list[Sample]:
    samples = []
    for index, (row, real, scored) in enumerate(zip(batch.tokens, batch.real, batch.scored, strict=True)):
        prompt = row[real & ~scored].tolist()
        given = [Given(0, len(prompt), tokenizer.decode(prompt))] if prompt else []
        canvas = Canvas(prompt + [tokenizer.mask_id] * (len(row) - len(prompt)), given)
        if isinstance(tokenizer, Spelling):
            (canvas,) = puzzle_canvases(tokenizer, [tokenizer.write_prompt(row.tolist())])
        tokens = canvas.trim(row[real].tolist(), tokenizer, layout)
        pieces = tokenizer.finished_pieces(tokens)
        answer = canvas.answer(tokens, pieces, tokenizer) if prompt or layout != "packed" else "".join(pieces)
        samples.append(Sample(index, canvas.render(pieces), tokens, 0, canvas, [], answer))
    return samples


def canvases_like(samples: list[Sample], count: int) -> list[Canvas]:
    return [samples[index % len(samples)].canvas for index in range(count)]

"""A self-contained page that plays samples' denoising, step by step."""

import json
import math
from pathlib import Path
from typing import Any

from ccdd.common.storage import write_text
from ccdd.data.tokenizers.tokenizer import Tokenizer
from ccdd.models.generate import Change, Frame, Sample


def _story(sample: Sample, tokenizer: Tokenizer) -> dict[str, Any]:
    """Each step lists only the positions that it changes: [position, text or null for a mask, confidence]."""
    canvas = sample.canvas
    given = [Change(place, token, math.nan) for place, token in enumerate(canvas.tokens) if token != tokenizer.mask_id]
    frames, final = [Frame(1.0, given, 0), *sample.frames], list(canvas.tokens)
    for frame in frames:
        for position, token, _ in frame.changes:
            final[position] = token
    final_pieces = tokenizer.pieces(final)

    def piece(position: int, token: int) -> str | None:
        if token == tokenizer.mask_id:
            return None
        if token == tokenizer.eos_id:
            return "⏎"
        # A token is spelled after its final neighbour, so that a word does not change its spacing as others appear.
        if token == final[position]:
            return final_pieces[position]
        return tokenizer.pieces([*final[max(position - 1, 0) : position], token])[-1]

    steps = []
    for frame in frames:
        changes = [
            [position, piece(position, token), None if math.isnan(confidence) else round(confidence, 4)]
            for position, token, confidence in frame.changes
        ]
        steps.append({"time": round(frame.time, 4), "nfe": frame.nfe, "changes": changes})
        steps[-1]["latent"] = "".join(tokenizer.pieces(frame.latent))
    return {"index": sample.index, "text": sample.text, "length": len(final), "steps": steps}


def write_trajectory(path: Path, samples: list[Sample], tokenizer: Tokenizer, title: str) -> None:
    data = json.dumps({"title": title, "samples": [_story(sample, tokenizer) for sample in samples if sample.frames]})
    # No text can close the script element or open a comment in it, and the page only ever sets textContent.
    escaped = data.replace("<", "\\u003c").replace(">", "\\u003e").replace("&", "\\u0026")
    write_text(path, Path(__file__).with_suffix(".html").read_text(encoding="utf-8").replace("__DATA__", escaped))

"""From a user's texts to the conditions that guidance follows: a direction, a latent to vary, a negative prompt."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ccdd.common.errors import require
from ccdd.data.messages import Message
from ccdd.data.sources.reader import read_prompts
from ccdd.diffusion.noise import Noise
from ccdd.encoders.base import by_blocks
from ccdd.models.arguments import list_of, text_of
from ccdd.models.generate import padded
from ccdd.models.prompts import Messages, Prompts, reply_canvas
from ccdd.models.spec import ModelSpec
from ccdd.sampling.canvas import Canvas
from ccdd.sampling.settings import Sampler

if TYPE_CHECKING:
    from ccdd.models.model import Model

Examples = str | PathLike | Sequence[str | Tensor]  # a file, or texts or their latents
SHIFT = 0.6  # the length of a direction, where the latent's noise has a standard deviation of 1 in each dimension
PROMPT_GUIDANCE = 1.5  # the default under a negative prompt
PASS_TOKENS = 4096
MEAN_ROWS = 8  # from which the mean latent is estimated


def usual_options(spec: ModelSpec, steered: bool) -> dict[str, float]:
    """The defaults under `steer` and `away`, or else under `like`. A table tells tokens better than topics."""
    is_table = "table" in (spec.encoder or {})
    guidance = (2.0 if is_table else 1.25) if steered else 2.5
    return {"guidance": guidance} | ({"variation": 0.7} if is_table else {})


def require_latent(model: "Model") -> None:
    require(
        model.spec.is_joint,
        f"{model.path} has no latent, which steer, away, like and encode need. Give it one by training on: "
        f"ccdd train checkpoint={model.path} model=mdit encoder=minilm",
    )


def encoded(model: "Model", texts: Sequence[str]) -> list[Tensor]:
    """[tokens, dim] for each text. It is read in rows of the model's window, as the training text was."""
    spec, length = model.spec, model.spec.seq_len
    encoder, tokens = by_blocks(model.encoder, spec.method.block_length), list(map(spec.tokenizer.encode, texts))
    require(all(tokens), "A text to encode is empty. Leave it out.")
    rows = [ids[start : start + length] for ids in tokens for start in range(0, len(ids), length)]
    size, found = max(1, PASS_TOKENS // length), []
    for part in (rows[first : first + size] for first in range(0, len(rows), size)):
        filled = [row + [spec.tokenizer.eos_id] * (length - len(row)) for row in part] if spec.fills_rows else part
        with torch.no_grad():
            latents = encoder(*padded(filled, spec.tokenizer.pad_id, model.device)).cpu()
        found += [own[: len(row)] for own, row in zip(latents, part, strict=True)]
    return list(torch.cat(found).split(list(map(len, tokens)))) if found else []


def latents_of(model: "Model", given: Sequence[Any], name: str) -> list[Tensor]:
    """Of texts, among which latents may stand."""
    require_latent(model)
    texts = [text_of(one, name) for one in given if not isinstance(one, Tensor)]
    require(given and all(map(str.strip, texts)), f"{name} is empty, or holds an empty text. Give it some words.")
    new, dim = iter(encoded(model, texts) if texts else ()), model.spec.architecture.latent_dim
    latents = [one.float().cpu() if isinstance(one, Tensor) else next(new) for one in given]
    fits = all(one.shape[1:] == (dim,) and len(one) and one.isfinite().all() for one in latents)
    require(fits, f"A latent in {name} must be a finite tensor [tokens, {dim}], as model.encode returns it.")
    return latents


def examples_of(model: "Model", encoding: str = "utf-8", **sides: Examples | None) -> dict[str, list[Tensor]]:
    """The latents of `steer` and of `away`, for those that are given."""
    found = {}
    for name, given in sides.items():
        if isinstance(given, str | PathLike):
            given = [prompt.text for prompt in read_prompts(str(given), encoding, name)]
        if given is not None:
            found[name] = latents_of(model, list_of(given, name), name)
            require(
                model.spec.is_steerable,
                f"{model.path} cannot be steered: its latents are {model.spec.latents}. "
                "Train with encoder=minilm, or with encoder=counted, which needs no download.",
            )
    return found


def direction_of(model: "Model", steer: Examples | None, away: Examples | None, encoding: str) -> Tensor:
    """[dim], of the length `SHIFT`: from the mean latent of `away` to that of `steer`. Training text fills a gap."""
    latents = examples_of(model, encoding, steer=steer, away=away)
    means = {name: torch.cat(own).mean(0) for name, own in latents.items()}
    if len(means) == 1:  # the training text's mean latent is what the network predicts from pure noise
        (own,), spec, rows = latents.values(), model.spec, torch.arange(MEAN_ROWS, device=model.device)
        masks = rows.new_full((MEAN_ROWS, spec.method.pass_length(spec.seq_len)), spec.tokenizer.mask_id)
        length = sum(map(len, own)) // len(own) // 2 + 1  # the later positions of a filled row mostly hold end tokens
        with model.inference():
            expected = spec.method.expected_latents(model.denoiser, masks, Noise(rows, ("mean",)))
        usual = expected[:, :length].mean((0, 1)).float().cpu()
        means = {"steer": usual, "away": usual} | means
    difference = means["steer"] - means["away"]
    require(difference.norm() > 1e-4, "steer and away hold the same texts, so they point nowhere. Change one.")
    return SHIFT * difference / difference.norm()


def plan(
    model: "Model",
    num_samples: int,
    prompt: Prompts | None = None,
    template: str | None = None,
    length: int | None = None,
    new_tokens: int | None = None,
    messages: Messages | Sequence[Messages] | None = None,
    *,
    steer: Examples | None = None,
    away: Examples | None = None,
    like: str | Tensor | None = None,
    negative_prompt: str | None = None,
    encoding: str = "utf-8",
    **options: Any,
) -> tuple[list[Canvas], Sampler]:
    """What `Model.sample` needs for these arguments of `generate`. `encoding` is that of the example files."""
    direction = None if steer is None and away is None else direction_of(model, steer, away, encoding)
    latent = None if like is None else latents_of(model, [like], "like")[0]
    if latent is not None and template is None and length is None and new_tokens is None:
        new_tokens = len(latent)
    if latent is None and options.get("variation") is not None:
        model.warn("variation acts only with like.")
    canvases = model.canvases(num_samples, prompt, template, length, new_tokens, messages)
    canvases = [replace(canvas, direction=direction, like=latent) for canvas in canvases]
    usual = {} if direction is None and latent is None else usual_options(model.spec, direction is not None)
    if negative_prompt is not None:
        require(template is None, "negative_prompt stands for a prompt. With a template, leave it out.")
        text, window = text_of(negative_prompt, "negative_prompt"), model.spec.seq_len
        for place, canvas in enumerate(canvases):
            other = reply_canvas(model, [Message("user", text)]) if canvas.is_reply else model.prompt_canvas(text)
            count = other.given_end
            require(count < window, f"negative_prompt takes {count} tokens, and the window has {window}. Shorten it.")
            other = replace(other, tokens=other.tokens[:count] + canvas.tokens[canvas.given_end :])
            canvases[place] = replace(canvas, negative=other)
        usual["prompt_guidance"] = PROMPT_GUIDANCE
    sampler = model.sampler(**usual | {name: value for name, value in options.items() if value is not None})
    if sampler.prompt_guidance != 1 and not any(canvas.given or canvas.negative for canvas in canvases):
        model.warn("prompt_guidance acts only with a prompt or a negative_prompt.")
        sampler = replace(sampler, prompt_guidance=1.0)
    return canvases, sampler

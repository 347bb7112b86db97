"""Samples a merged diffusion model with transformers alone. An export ships it as `custom_generate/generate.py`.

It writes what `ccdd sample guidance=0` does for the same seed. It keeps no cache, so ccdd is faster.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ccdd.diffusion.noise import Noise

RULES = ("ancestral", "even", "random", "spread", "confidence")
DRAWING = ("temperature", "top_k", "top_p", "min_p")
OBEYED = (*DRAWING, "do_sample", "max_new_tokens", "max_length", "num_return_sequences", "eos_token_id", "pad_token_id")
STAMPS = ("transformers_version", "_from_model_config")  # which a generation config carries
IGNORED = ("use_cache", "trust_remote_code", "token_type_ids", "bos_token_id", *STAMPS)  # these change no token here
# The value at which an option does nothing. It is False for any other.
NEUTRAL = {"top_k": 0, "top_p": 1, "min_p": 0, "num_beams": 1, "repetition_penalty": 1, "length_penalty": 1}


def _logits(model: Any, tokens: Tensor, start: int, form: dict[str, Any]) -> Tensor:
    """[B, L − start, V]: of the block that begins at `start`, and ends `tokens`."""
    before, after = (tokens.new_tensor(form[side]).expand(len(tokens), -1) for side in ("before", "after"))
    row, lead, mask = torch.cat([before, tokens, after], 1), before.shape[1], None
    if size := form["block_length"]:
        place = torch.arange(-lead, tokens.shape[1], device=tokens.device)
        block = place.where((place < 0) | ((place < start) & form["causal"]), place // size * size)
        hidden = (block[:, None] < block)[None, None]
        mask = torch.zeros_like(hidden, dtype=model.dtype).masked_fill(hidden, -torch.inf)
    logits = model(input_ids=row, attention_mask=mask).logits.double()
    logits = torch.cat([logits[:, :1], logits[:, :-1]], 1) if form["shifted"] else logits
    logits[..., form["rows"] :] = logits[..., form["mask_id"]] = -torch.inf
    return logits[:, lead + start : lead + tokens.shape[1]]


def _probabilities(logits: Tensor, form: dict[str, Any]) -> Tensor:
    """[B, L, V]: after the temperature, top-k, top-p and min-p."""
    from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    scores = TemperatureLogitsWarper(float(form["temperature"]))(None, logits.flatten(0, 1))
    for name, warper in (("top_k", TopKLogitsWarper), ("top_p", TopPLogitsWarper), ("min_p", MinPLogitsWarper)):
        if form[name] != NEUTRAL[name]:
            scores = warper(form[name])(None, scores)
    return scores.softmax(1).view_as(logits)


def _step(logits: Tensor, tokens: Tensor, free: Tensor, index: int, noise: Noise, form: dict[str, Any]) -> Tensor:
    steps, masked, rule = form["steps"], tokens == form["mask_id"], form["reveal"]
    for end, penalty in form["eos_penalty"]:
        logits[..., end] -= penalty
    drawn = noise.categorical("draw", _probabilities(logits, form)) if form["temperature"] else logits.argmax(2)
    m_t, m_s = form["clocks"][index : index + 2]
    chances = noise.uniform("reveal", tokens.shape[1], dtype=torch.float64)
    if rule == "ancestral":
        return drawn.where(masked & (chances >= m_s / m_t), tokens)
    if rule == "spread":
        return drawn.where(masked & ((free.cumsum(1) - 1) % steps == index), tokens)
    scores = logits.softmax(2).gather(2, drawn[..., None])[..., 0] if rule == "confidence" else -chances
    count = masked.sum(1) - (free.sum(1).double() * m_s).round()
    return drawn.where(scores.masked_fill(~masked, -2).argsort(1, descending=True).argsort(1) < count[:, None], tokens)


def _asked(model: Any, generation_config: Any, options: dict[str, Any]) -> dict[str, Any]:
    """The stored sampler, under the caller's options. The export's own `sequence_bias` is a message and no option."""
    asked = model.generation_config.to_diff_dict() | (generation_config.to_diff_dict() if generation_config else {})
    asked = {name: value for name, value in asked.items() if not (name == "sequence_bias" and isinstance(value, str))}
    asked |= {name: value for name, value in options.items() if value is not None}
    if str(asked.get("custom_generate")) == model.name_or_path:  # which asks for this very function
        del asked["custom_generate"]
    for name, value in asked.items():
        does_nothing = isinstance(value, int | float) and value == NEUTRAL.get(name, False)
        if name not in (*OBEYED, *IGNORED) and not does_nothing:
            raise ValueError(f"The diffusion sampler cannot follow {name}. It takes seed, {', '.join(OBEYED)}.")
        if name in ("max_new_tokens", "num_return_sequences") and value < 1:
            raise ValueError(f"{name} is {value}. It must be at least 1.")
    form = model.config.diffusion | asked
    if form["reveal"] not in RULES:
        raise ValueError(f"This sampler follows reveal={', '.join(RULES)}, and not {form['reveal']}. Use ccdd.load.")
    if "do_sample" in asked:
        form["temperature"] = asked.get("temperature", form["temperature"] or 1) if asked["do_sample"] else 0
    if "eos_token_id" in asked:
        form["ends"] = torch.as_tensor(asked["eos_token_id"]).flatten().tolist()
    return form


@torch.no_grad()
def generate(
    inputs: Tensor | None = None,
    generation_config: Any = None,
    *,
    model: Any,
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    seed: int | None = None,
    **options: Any,
) -> Tensor:
    """The prompts' token ids [B, L] and what follows them, up to the model's window or the length that is asked for.

    Without a `seed`, torch's generator gives one. `options` are those of transformers in `OBEYED`.
    """
    form, prompts = _asked(model, generation_config, options), input_ids if inputs is None else inputs
    if attention_mask is not None and not attention_mask.all():
        raise ValueError("Give prompts of one length, without padding.")
    prompts = torch.zeros(1, 0, dtype=torch.long, device=model.device) if prompts is None else prompts
    prompts = prompts.repeat_interleave(form.get("num_return_sequences", 1), 0)
    before, closing = form["before"], form["closing"]
    given = prompts[:, len(before) :] if prompts[0, : len(before)].tolist() == before else prompts
    given = given[:, : -len(closing)] if closing and given[0].tolist()[-1:] == closing[-1:] else given
    given = torch.cat([given, given.new_tensor(form["separator"]).expand(len(given), -1)], 1)
    if (room := form["seq_len"] - given.shape[1]) < 1:
        raise ValueError(f"The prompt leaves no room in this model's window of {form['seq_len']} tokens.")
    if (wanted := form.get("max_new_tokens") or form.get("max_length", math.inf) - prompts.shape[1]) < 1:
        raise ValueError(f"The prompt has {prompts.shape[1]} tokens, and max_length counts them. Raise it.")

    seed = int(torch.randint(2**62, ())) if seed is None else int(seed)
    tokens, ends = torch.nn.functional.pad(given, (0, room), value=form["mask_id"]), given.new_tensor(form["ends"])
    free, size = tokens == form["mask_id"], form["block_length"] or form["seq_len"]
    noise = Noise(torch.arange(len(given), device=given.device), ("sample", seed, 0))
    last = given.shape[1] + min(room, wanted)
    for start in range(given.shape[1] // size * size, last, size):
        part, own = slice(start, start + size), noise.fork("block", start) if start else noise
        for index in range(form["steps"]):
            if (tokens[:, part] == form["mask_id"]).any():
                logits = _logits(model, tokens[:, : start + size], start, form)
                tokens[:, part] = _step(logits, tokens[:, part], free[:, part], index, own.fork(index), form)
        is_end = torch.isin(tokens, ends) & free
        past_end = is_end.cumsum(1) > is_end.long()
        tokens = tokens.masked_fill(past_end, form["ends"][0]) if form["ends"] else tokens
    tokens = tokens.masked_fill(past_end, form["pad_token_id"]) if "pad_token_id" in form else tokens
    return torch.cat([prompts, tokens[:, given.shape[1] : last]], 1)

"""One step's network passes. The conditional ones (with the latent) and the unconditional ones share a batch.

A step waits for the device once, here, to learn how many rows and candidates it has.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ccdd.diffusion.denoiser import Denoised, Denoiser, Inputs
from ccdd.sampling.state import Pass, State


class Passes(NamedTuple):
    places: tuple[Tensor, Tensor]  # the rows [N] and columns [N] of the candidates
    nfe: Tensor  # [B]: the passes that each sample took
    conditional: Tensor  # [N, D]: the head's input at the candidates. Each is empty if no such pass ran
    unconditional: Tensor
    estimate: Tensor | None = None  # [B, L, d]: ẑ_0
    memory: Tensor | None = None
    network: Pass | None = None


def true_places(*masks: Tensor) -> list[Tensor]:
    """`nonzero` of each, for a single wait."""
    counts = torch.stack([mask.sum() for mask in masks]).tolist()
    return [torch.nonzero_static(mask, size=count) for mask, count in zip(masks, counts, strict=True)]


def _repeats(state: State, running: Tensor, latents: Tensor | None = None) -> Tensor:
    """[B] bool. Samples of one prompt and one noise start alike, so a first pass serves the rows after it too."""
    template, repeats = state.template, torch.zeros_like(running)
    if state.index == 0 and template.past is None and not template.layers:
        rows = state.tokens if template.attention_mask is None else state.tokens.where(template.attention_mask, -1)
        repeats[1:] = running[1:] & running[:-1] & (rows[1:] == rows[:-1]).all(1)
        if latents is not None:
            repeats[1:] &= (latents[1:] == latents[:-1]).flatten(1).all(1)
    return repeats


def run_passes(
    network: Denoiser, state: State, inputs: Inputs, candidates: Tensor, conditional: Tensor, unconditional: Tensor
) -> Passes:
    """`inputs` and `candidates` [B, L] cover all samples. The last two [B] say which of them take which pass."""
    template, batch = state.template, len(candidates)
    running = torch.cat([conditional, unconditional])
    distinct = running & ~torch.cat([_repeats(state, conditional, inputs.latents), _repeats(state, unconditional)])
    found, with_latent, slots, computed = true_places(candidates, conditional, running, distinct)
    (rows, columns), first, nothing = found.unbind(1), len(with_latent), state.time.new_zeros(0, 0)
    passes = Passes((rows, columns), running.view(2, batch).sum(0), nothing, nothing, state.estimate, state.memory)
    if not len(slots):
        return passes

    slots, computed, z_t = slots[:, 0], computed[:, 0], inputs.latents
    inputs = inputs._replace(attention_mask=template.attention_mask, latent_count=len(rows)).rows(computed % batch)
    for name in ("latents", "estimate"):
        if (given := getattr(inputs, name)) is not None:
            inputs = inputs._replace(**{name: given.masked_fill((computed >= batch)[:, None, None], 0)})
    memory = None if state.memory is None else state.memory.flatten(0, 1)
    cache = None if template.past is None else template.past(computed % batch)
    output = network(
        inputs._replace(layers=template.layers, cache=cache, memory=None if memory is None else memory[computed])
    )
    if len(computed) < len(slots):
        source = (distinct.cumsum(0) - 1)[slots]
        latents, kept = (None if part is None else part[source] for part in (output.latents, output.memory))
        output = Denoised(output.hidden[source], latents, memory=kept)

    place, shown = running.cumsum(0) - 1, slots[: first or None] % batch
    if output.memory is not None:
        memory = output.memory.new_zeros(2 * batch, *output.memory.shape[1:]) if memory is None else memory
        passes = passes._replace(memory=memory.index_put((slots,), output.memory.detach()).unflatten(0, (2, batch)))
    if first and state.estimate is not None and output.latents is not None:
        passes = passes._replace(estimate=state.estimate.index_put((shown,), output.latents[:first].detach()))
    return passes._replace(
        conditional=output.hidden[place[rows], columns] if first else nothing,
        unconditional=output.hidden[place[batch + rows], columns] if len(slots) > first else nothing,
        network=Pass(shown, state.tokens[shown], z_t[shown] if first and z_t is not None else None, output),
    )

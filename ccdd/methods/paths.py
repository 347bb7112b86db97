"""The probability of a sampler's path: the product, over its passes, of the probabilities of the tokens drawn."""

import math
from collections.abc import Iterable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ccdd.diffusion.clean import Clean
from ccdd.diffusion.denoiser import Denoiser
from ccdd.diffusion.noise import Noise
from ccdd.methods.base import Method
from ccdd.sampling.settings import Sampler
from ccdd.sampling.state import State, Template


def template_of(method: Method, network: Denoiser, batch: Clean, sampler: Sampler) -> Template:
    """To write the scored positions, with no temperature, truncation or penalty between the logits and the draws."""
    sampler = replace(sampler, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, eos_penalty=0.0)
    mask_id = method.tokens.mask_id
    tokens = batch.tokens.masked_fill(batch.scored, mask_id)
    return Template(tokens, mask_id, sampler, network.latent_dim, batch.attention_mask)


def pass_nats(network: Denoiser, states: Iterable[State]) -> Tensor:
    """[steps, B] float64: −log p of each step's draws."""
    found = []
    for state in states:
        found.append(torch.zeros_like(state.time))
        if state.choice is not None:
            places, hidden, draws, _ = state.choice
            for rows, logits in network.head.logits(hidden):
                nats = F.cross_entropy(logits, draws.tokens[places][rows], reduction="none")
                found[-1].index_add_(0, places[0][rows], nats.double())
    return torch.stack(found)


def nats_in_passes(
    method: Method, network: Denoiser, batch: Clean, sampler: Sampler, noise: Noise, draws: int
) -> Tensor:
    """[B]: −log of the probability that `reveal=spread` writes each text in `sampler.steps` passes, at temperature 1.

    With a latent that is a mean over the noise, and the mean of `draws` inside the logarithm gives an upper bound.
    """
    template = template_of(method, network, batch, replace(sampler, reveal="spread", reveal_options={}))
    template, count = replace(template, target=batch.tokens), draws if method.has_latent and sampler.guidance else 1
    nats = torch.stack([pass_nats(network, method.sample(network, template, noise.fork(i))) for i in range(count)])
    nats = nats if "jumps" in method.needs else nats.sum(1, keepdim=True)  # each jump has noise of its own
    return (math.log(count) - (-nats).logsumexp(0)).sum(0)

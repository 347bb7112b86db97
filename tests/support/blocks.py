"""Tiny block models, and their likelihoods by enumeration."""

import itertools
from dataclasses import replace

import torch

from ccdd.diffusion.denoiser import Inputs
from tests.support.models import MASK, VOCAB, make_process, random_backbone

SYMBOLS = torch.tensor([token for token in range(VOCAB) if token != MASK])


def block_model(name, block_length, clocks=True, **changes):
    """A random network and its process. Without `clocks`, it ignores the noise level that it is told."""
    model = random_backbone(name, block_length=block_length, **changes).requires_grad_(False)
    for key, weight in model.named_parameters():
        if not clocks and "_clock.mlp.0.weight" in key:
            weight.zero_()
    return model, replace(make_process(), block_length=block_length)


def texts_of(length):
    return torch.cartesian_prod(*[SYMBOLS] * length)


def exact_figures(model, texts):
    """Each text's probability when a block's tokens are drawn one by one in a random order, and its bound in nats.

    The network is shown nothing after the block, and no token that is still to be drawn.
    """
    size, zero = model.architecture.block_length, torch.zeros(len(texts))
    probability, bound = 1, 0
    for start in range(0, texts.shape[1], size):
        places, logs = range(start, min(start + size, texts.shape[1])), []
        for order in itertools.permutations(places):
            tokens, total = texts[:, : places.stop].clone(), 0
            tokens[:, start:] = MASK
            for place in order:
                hidden = model(Inputs(tokens, None, zero, zero)).hidden[:, place]
                logits = torch.cat([chunk for _, chunk in model.head.logits(hidden)]).double()
                total = total + logits.log_softmax(1).gather(1, texts[:, place, None])[:, 0]
                tokens[:, place] = texts[:, place]
            logs.append(total)
        probability, bound = probability * torch.stack(logs).exp().mean(0), bound - torch.stack(logs).mean(0)
    return probability, bound

"""The times at which the network runs."""

import math

import torch
from torch import Tensor

from ccdd.common.errors import require
from ccdd.diffusion.schedule import Schedule
from ccdd.sampling.rules import rule_class
from ccdd.sampling.settings import Sampler


def sampling_times(sampler: Sampler, schedule: Schedule) -> Tensor:
    """[steps + 1] float64, falling from `start_time` to 0. The network runs at all but the last."""
    left = torch.linspace(1, 0, sampler.steps + 1, dtype=torch.float64)
    # Where a rule sets the token clock itself, the two clocks stay paired as in training.
    if sampler.time_grid == "tokens" or rule_class(sampler.reveal).pace != "schedule":
        require(not schedule.latents_only, "time_grid=tokens needs a token clock, which model=continuous lacks.")
        start = schedule.token_clock(left.new_tensor(sampler.start_time))
        return torch.cat([left.new_tensor([sampler.start_time]), schedule.time_at(start * left[1:])])
    if sampler.time_grid == "cosine":
        left = (left * math.pi / 2).sin()
    elif not isinstance(sampler.time_grid, str):
        left = left**sampler.time_grid
    return sampler.start_time * left

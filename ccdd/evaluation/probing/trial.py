"""Tries the saved probes on problems that they never saw, beside plain sampling."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ccdd.evaluation.job import Job
from ccdd.evaluation.probing.live import pooled_sampling, sample_selectively
from ccdd.evaluation.probing.problems import ProblemSet
from ccdd.evaluation.probing.saved import CombinedProbe, PaperProbe
from ccdd.models.generate import Sample
from ccdd.models.model import LanguageModel

FEWER_STEPS = 0.75  # of the steps: the other way to save passes, which needs no probe


def try_exits(
    job: Job, model: LanguageModel, probes: dict[str, PaperProbe | CombinedProbe], problems: ProblemSet, repeats: int
) -> dict[str, Any]:
    """Every way in turn, and the shortest time of each. All are pooled, which saves time without any probe."""
    canvases, first, sampler = problems.canvases(model), next(iter(probes)), probes["paper"].sampler
    fewer = replace(sampler, steps=int(FEWER_STEPS * sampler.steps))
    ways: dict[str, Callable[..., list[Sample]]] = {
        "plain": pooled_sampling(model, sampler, job.seed, job.batch_size),
        **{
            name: partial(sample_selectively, model, probe, seed=job.seed, batch_size=job.batch_size)
            for name, probe in probes.items()
        },
        "fewer_steps": pooled_sampling(model, fewer, job.seed, job.batch_size),
    }
    written, seconds = {}, dict.fromkeys(ways, np.inf)
    for name in [*ways] * repeats:
        start, written[name] = time.perf_counter(), ways[name](canvases)
        seconds[name] = min(seconds[name], time.perf_counter() - start)
    found: dict[str, dict[str, Any]] = {}
    for name, samples in written.items():
        stopped = np.array([sample.stopped for sample in samples])
        right = problems.grade([problems.benchmark.answer(model, sample) for sample in samples]) & ~stopped
        way: dict[str, Any] = {
            "steps": (fewer if name == "fewer_steps" else sampler).steps,
            "seconds": seconds[name],
            "passes": sum(sample.nfe for sample in samples),
            "correct": int(right.sum()),
            "stopped": int(stopped.sum()),
        }
        found[name] = way
        plain = found["plain"]
        way["passes_saved"] = 1 - way["passes"] / plain["passes"]
        way["correct_lost"] = 1 - way["correct"] / plain["correct"] if plain["correct"] else None
    headline = {
        f"{key}_{label}": found[name][key]
        for label, name in (("plain", "plain"), ("live", first))
        for key in ("seconds", "passes", "correct")
    }
    return {"problems": len(canvases), "stopped": found[first]["stopped"], **headline, "ways": found}

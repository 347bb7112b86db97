"""`ccdd train`, and `prepare` and `check`, which take its options. Those are checked before torch is imported."""

import logging
import os

from ccdd.commands.config import import_named_plugins
from ccdd.options.layers import Request
from ccdd.training.options import checked
from ccdd.training.settings import TrainSettings

log = logging.getLogger(__name__)
Settings = TrainSettings


def train(request: Request) -> None:
    if checked(request).dry_run:
        from ccdd.training.dry_run import dry_run

        dry_run(request)
    else:
        from ccdd.training import run

        run.train(request)


def check(request: Request) -> None:
    checked(request)
    from ccdd.training.checks import check_machine

    check_machine(request)


def prepare(request: Request, first: bool = True) -> None:
    """Any number of these may run together, as in a SLURM array. They share the work through the cache's locks."""
    checked(request)
    import torch

    from ccdd.training.launch import ranks_to_start
    from ccdd.training.plan import Plan

    plan = Plan(request)
    data = plan.make_data()
    for part in data.train.parts if data.train is not None else ():
        log.info(f"{part.info['tokens']:,} tokens are prepared in {part.folder}")
    plan.make_module(data)
    missing = [cache for cache in plan.latent_caches if cache.missing()]
    shares = first and missing and plan.device.type == "cuda"
    others = min(ranks_to_start(plan.settings.trainer), torch.cuda.device_count() - 1) if shares else 0
    helpers = torch.multiprocessing.spawn(_help_prepare, (request,), others, join=False, daemon=True)
    try:
        for cache in missing:
            cache.fill(plan.device, progress=first)  # also takes over from a helper that has failed
    finally:
        for process in helpers.processes:
            process.kill()
            process.join()
    log.info("Ready: `ccdd train` with the same options has nothing left to prepare.")


def _help_prepare(number: int, request: Request) -> None:
    os.environ["LOCAL_RANK"] = str(number + 1)  # which picks its GPU
    import_named_plugins(request)
    prepare(request, first=False)

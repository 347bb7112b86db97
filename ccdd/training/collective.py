"""The collective that `ccdd check` tries. Each of its processes imports this file, so it needs torch alone."""

import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist


def _add_ranks(rank: int, count: int, kind: str, meeting: str) -> None:
    device = torch.device("cuda", rank) if kind == "cuda" else torch.device("cpu")
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, meeting, timedelta(seconds=60), world_size=count, rank=rank)
    values = torch.full((2**20,), rank + 1.0, device=device)
    dist.all_reduce(values)
    if not (values == count * (count + 1) / 2).all():
        raise RuntimeError(f"rank {rank} got a wrong sum")
    dist.destroy_process_group()


def add_across(kind: str, count: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        try:
            torch.multiprocessing.spawn(_add_ranks, (count, kind, Path(folder, "ranks").as_uri()), nprocs=count)
        except torch.multiprocessing.ProcessRaisedException as error:  # its message is a traceback
            raise RuntimeError(str(error).strip().splitlines()[-1]) from error
    return "every rank got the right sum"

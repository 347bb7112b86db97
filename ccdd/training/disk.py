"""What a run puts on disk. Its checkpoints come first, and the latent cache gets what they leave."""

import logging
import shutil
from pathlib import Path

import torch

from ccdd.common.errors import require
from ccdd.common.storage import cache_root, human_bytes
from ccdd.encoders.base import by_blocks
from ccdd.encoders.cache import LatentCache
from ccdd.encoders.contextual import encodes_in_bf16
from ccdd.formats.checkpoint import FOLDER
from ccdd.modules.base import DiffusionModule
from ccdd.modules.data import TextDataModule
from ccdd.modules.optimizing import stored_parameters
from ccdd.training.settings import TrainSettings

log = logging.getLogger(__name__)
HEADROOM = 0.9  # the share of the remaining disk that the cache may take


def nearest_folder(path: Path) -> Path:
    return next(folder for folder in (path.absolute(), *path.absolute().parents) if folder.exists())


def free_bytes(path: Path) -> int:
    return shutil.disk_usage(nearest_folder(path)).free


def share_a_disk(first: Path, second: Path) -> bool:
    return nearest_folder(first).stat().st_dev == nearest_folder(second).stat().st_dev


def checkpoint_bytes(settings: TrainSettings, trained: int) -> int:
    """So many weights, their two moments and their average, in float32."""
    return 4 * trained * (4 if settings.ema else 3)


def checkpoint_count(settings: TrainSettings) -> int:
    """The last, the previous and the best, a new last and best while they are written, and the milestones."""
    return 5 + (settings.max_steps // settings.milestone_every if settings.milestone_every else 0)


def why_uncached(settings: TrainSettings) -> str | None:
    """What keeps this run's latents from being cached, whatever the disk."""
    if settings.data.get("streaming"):
        return "A stream's latents"
    return "Under latent_masking=reencode the latents" if settings.latent_masking == "reencode" else None


def plan_caches(
    settings: TrainSettings, data: TextDataModule, module: DiffusionModule, device: torch.device, folder: Path
) -> list[LatentCache]:
    """A latent cache for each source, if the run in `folder` is to use one. Says what was decided, and why."""
    wanted, encoder = settings.encoder.cache, module.encoder
    if encoder is None or encoder.key is None or not wanted:
        return []
    if (cause := why_uncached(settings)) or data.train is None:
        require(wanted == "auto", f"{cause} cannot be cached. Use encoder.cache=auto.")
        log.info(f"{cause} cannot be cached, so they are encoded on the fly.")
        return []
    root, encoder = cache_root(settings.cache_dir), by_blocks(encoder, settings.block_length)
    caches = [LatentCache(root, part, encoder) for part in data.train.parts]
    if encodes_in_bf16(device):  # a whole cache in float32 serves a GPU too
        caches = [LatentCache(root, one.split, encoder, bf16=True) if one.missing() else one for one in caches]
    size = f"{human_bytes(sum(one.size for one in caches))} ({2 * encoder.dim} bytes a token)"
    needed, free = sum(one.missing_bytes() for one in caches), free_bytes(root)
    to_come = max(2, checkpoint_count(settings) - len(list((folder / FOLDER).glob("*.ckpt"))))
    each = checkpoint_bytes(settings, sum(weight.numel() for weight in stored_parameters(module).values()))
    reserved = to_come * each if share_a_disk(root, folder) else 0
    if needed > HEADROOM * max(0, free - reserved):
        log.warning(
            f"The latent cache needs {size}. {human_bytes(free)} is free, and the checkpoints need "
            f"{human_bytes(reserved)} of that, so latents are encoded on the fly. Set cache_dir to a larger disk to "
            "train faster."
        )
        return []
    if wanted == "auto" and needed and settings.max_steps * settings.batch_size < len(data.train):
        log.info("This run reads less than one epoch, so latents are encoded on the fly.")
        return []
    log.info(f"Latent cache: {size} in {caches[0].folder.parent if caches[1:] else caches[0].folder}")
    data.fill_latents = [one.fill for one in caches]
    return caches

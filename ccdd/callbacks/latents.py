"""Fills the latent cache once every rank has started, and hands it to the data."""

from lightning.pytorch import Callback, LightningModule, Trainer

from ccdd.data.module import TextDataModule
from ccdd.encoders.cache import LatentCache


class CachedLatents(Callback):
    def __init__(self, cache: LatentCache, data: TextDataModule) -> None:
        self.cache, self.data = cache, data

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        device = trainer.strategy.root_device
        self.cache.encoder.to(device)
        self.data.latents = self.cache.fill(device, progress=trainer.is_global_zero)

"""A few samples at every validation, in a file and as a wandb table."""

import json
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import WandbLogger

from ccdd.sampling.canvas import Canvas

FILE = "training_samples.jsonl"


class Samples(Callback):
    def __init__(self, folder: Path, canvases: list[Canvas]) -> None:
        self.path, self.canvases = folder / FILE, canvases

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        with pl_module.as_model() as model:
            samples = model.sample(self.canvases, model.spec.sampler, 0, len(self.canvases))
        texts, step = [sample.text for sample in samples], trainer.global_step
        if not trainer.is_global_zero:
            return
        with self.path.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps({"step": step, "text": text}, ensure_ascii=False) + "\n" for text in texts)
        for logger in trainer.loggers:
            if isinstance(logger, WandbLogger):
                logger.log_text("samples", ["step", "text"], [[str(step), text] for text in texts], step=step)

"""`ccdd.build`: what `ccdd train` would train, for a Trainer of the user's own."""

import os
from pathlib import Path

from ccdd.commands.config import read_request
from ccdd.modules.base import DiffusionModule
from ccdd.modules.data import TextDataModule
from ccdd.modules.optimizing import MakeOptimizer, MakeScheduler
from ccdd.options.layers import TYPED
from ccdd.training.plan import Plan


def build(
    *options: str,
    config_dir: str | Path | None = None,
    optimizer: MakeOptimizer | None = None,
    scheduler: MakeScheduler | None = None,
    module_class: type[DiffusionModule] | None = None,
) -> tuple[DiffusionModule, TextDataModule]:
    """A LightningModule and its DataModule, from any options of `ccdd train`.

    Args:
        options: As on the command line. Without `seed`, the seed is that of Lightning's `seed_everything`.
        config_dir: A folder of your own config files, as for `--config-dir`.
        optimizer: A function from the parameters to an optimizer, in place of ours.
        scheduler: A function from the optimizer to a scheduler, in place of our warm-up and decay.
        module_class: Your subclass of a model's class.

    Example:
        >>> module, data = ccdd.build("model=mdlm", "data=text", "data.train=a.txt")
        >>> lightning.Trainer(max_steps=100).fit(module, data)
    """
    implied = [f"seed={os.environ['PL_GLOBAL_SEED']}"] if "PL_GLOBAL_SEED" in os.environ else []
    if module_class is not None and module_class.name and not any(option.startswith("model=") for option in options):
        options = (f"model={module_class.name}", *options)
    request = read_request("train", [*implied, *options], None if config_dir is None else str(config_dir))
    plan = Plan(request.adding({"output_dir": "."}, TYPED), has_folder=False)  # the Trainer owns the folder
    data = plan.make_data()
    module = plan.make_module(data, module_class)
    module.make_optimizer, module.make_scheduler = optimizer or module.make_optimizer, scheduler
    return module, data

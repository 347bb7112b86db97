"""`ccdd.build`: what `ccdd train` would train, for a Trainer of the user's own."""

import os
from pathlib import Path

from ccdd.commands.config import read_settings
from ccdd.commands.jobs import import_named_plugins
from ccdd.commands.targets import optimizer_maker
from ccdd.commands.train import checked_settings
from ccdd.data.module import TextDataModule
from ccdd.modules.base import DiffusionModule
from ccdd.modules.optimizing import MakeOptimizer, MakeScheduler
from ccdd.training.assemble import make_data, plan_cache
from ccdd.training.prepare import complete, load_parent, new_module


def build(
    *options: str,
    config_dir: str | Path | None = None,
    optimizer: MakeOptimizer | None = None,
    scheduler: MakeScheduler | None = None,
    module_class: type[DiffusionModule] | None = None,
) -> tuple[DiffusionModule, TextDataModule]:
    """A LightningModule and its DataModule, from any options of `ccdd train`.

    `optimizer` is a function of the parameters, and `scheduler` one of the optimizer. `module_class` is your
    subclass of a model's class. Without a `seed` option, the seed is that of Lightning's `seed_everything`.
    """
    implied = [f"seed={os.environ['PL_GLOBAL_SEED']}"] if "PL_GLOBAL_SEED" in os.environ else []
    if module_class is not None and not any(option.startswith("model=") for option in options):
        options = (f"model={module_class.name}", *options)
    config = read_settings("train", [*implied, *options], None if config_dir is None else str(config_dir))
    import_named_plugins(config)
    checked_settings(config)
    chosen = [option.partition("=")[0] for option in options]
    parent = None if config["checkpoint"] is None else load_parent(config, read_settings("train", []), chosen)
    settings, source, device = complete(config, chosen)
    earlier = None if parent is None else parent.spec
    data = make_data(settings, source, earlier)
    module = new_module(settings, config, data, earlier, parent, device, module_class)
    module.make_optimizer, module.make_scheduler = optimizer or optimizer_maker(settings.optimizer.external), scheduler
    plan_cache(settings, data, module.encoder, device)
    return module, data

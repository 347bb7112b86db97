"""Diffusion language models that denoise tokens and latents together. docs/extending.md says what is public."""

import gc
import importlib
from typing import TYPE_CHECKING, Any

from ccdd.common.errors import UserError
from ccdd.common.registry import register

if TYPE_CHECKING:
    from ccdd.backbones.base import Backbone as Backbone
    from ccdd.callbacks.analysis import InContextLearning as InContextLearning
    from ccdd.callbacks.analysis import Probing as Probing
    from ccdd.callbacks.ema import EMA as EMA
    from ccdd.commands.build import build as build
    from ccdd.data.corpus import Corpus as Corpus
    from ccdd.data.corpus import Record as Record
    from ccdd.data.corpus import Source as Source
    from ccdd.diffusion.denoiser import Inputs as Inputs
    from ccdd.diffusion.schedule import Schedule as Schedule
    from ccdd.encoders.base import Encoder as Encoder
    from ccdd.formats.loading import load as load
    from ccdd.methods.base import Method as Method
    from ccdd.methods.objective import Loss as Loss
    from ccdd.methods.objective import Losses as Losses
    from ccdd.methods.objective import Objective as Objective
    from ccdd.modules.base import DiffusionModule as DiffusionModule
    from ccdd.modules.data import TextDataModule as TextDataModule
    from ccdd.modules.models import AR as AR
    from ccdd.modules.models import GIDD as GIDD
    from ccdd.modules.models import MDLM as MDLM
    from ccdd.modules.models import Continuous as Continuous
    from ccdd.modules.models import Looped as Looped
    from ccdd.modules.models import MDiT as MDiT
    from ccdd.modules.models import MMDiT as MMDiT
    from ccdd.modules.models import MoEDiT as MoEDiT
    from ccdd.puzzles.base import Problem as Problem
    from ccdd.puzzles.base import Puzzle as Puzzle
    from ccdd.sampling.reveal import RankedRule as RankedRule
    from ccdd.sampling.reveal import RevealRule as RevealRule
    from ccdd.sampling.state import State as State

# Each of those is imported when it is first used, so that `ccdd --help` does not wait for torch.
_EXPORTS = {
    "backbones.base": ["Backbone"],
    "callbacks.analysis": ["InContextLearning", "Probing"],
    "callbacks.ema": ["EMA"],
    "commands.build": ["build"],
    "data.corpus": ["Corpus", "Record", "Source"],
    "diffusion.denoiser": ["Inputs"],
    "diffusion.schedule": ["Schedule"],
    "encoders.base": ["Encoder"],
    "formats.loading": ["load"],
    "methods.base": ["Method"],
    "methods.objective": ["Loss", "Losses", "Objective"],
    "modules.base": ["DiffusionModule"],
    "modules.data": ["TextDataModule"],
    "modules.models": ["AR", "GIDD", "MDLM", "Continuous", "Looped", "MDiT", "MMDiT", "MoEDiT"],
    "puzzles.base": ["Problem", "Puzzle"],
    "sampling.reveal": ["RankedRule", "RevealRule"],
    "sampling.state": ["State"],
}
_MODULES = {name: f"ccdd.{module}" for module, names in _EXPORTS.items() for name in names}
__all__ = ["UserError", "register"]
__all__ += list(_MODULES)
__version__ = "0.4.0"


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'ccdd' has no attribute {name!r}")
    collecting = gc.isenabled()
    gc.disable()  # an import leaves little garbage, and each full collection walks all of torch
    try:
        return getattr(importlib.import_module(_MODULES[name]), name)
    finally:
        if collecting:
            gc.enable()

"""From an architecture to its network."""

from ccdd.backbones.architecture import Architecture
from ccdd.backbones.base import Backbone
from ccdd.backbones.baselines import Autoregressive, Looped
from ccdd.backbones.dit import DiT
from ccdd.backbones.mmdit import MMDiT
from ccdd.backbones.moedit import MoEDiT

BACKBONES: dict[str, type[Backbone]] = {
    "dit": DiT,
    "mmdit": MMDiT,
    "moedit": MoEDiT,
    "ar": Autoregressive,
    "looped": Looped,
}


def build_backbone(architecture: Architecture) -> Backbone:
    return BACKBONES[architecture.kind](architecture)

"""From an architecture to its network."""

from ccdd.backbones.architecture import Architecture
from ccdd.backbones.base import Backbone
from ccdd.common.registry import lookup


def build_backbone(architecture: Architecture) -> Backbone:
    return lookup("backbone", architecture.kind)(architecture)

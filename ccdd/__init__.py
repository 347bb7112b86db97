"""Diffusion language models that denoise tokens and latents together.

The public Python interface is `load`, the `generate` method of what it returns, and `UserError`.
"""

from typing import TYPE_CHECKING, Any

from ccdd.common.errors import UserError

if TYPE_CHECKING:
    from ccdd.encoders.base import Encoder
    from ccdd.models.model import load

__all__ = ["Encoder", "UserError", "load"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    if name == "load":  # imported late, so that `ccdd --help` does not wait for torch
        from ccdd.models.model import load

        return load
    if name == "Encoder":
        from ccdd.encoders.base import Encoder

        return Encoder
    raise AttributeError(f"module 'ccdd' has no attribute {name!r}")

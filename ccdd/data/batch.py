"""What the loaders hand to training and evaluation."""

from dataclasses import dataclass, fields, replace
from operator import itemgetter
from typing import Any

from torch import Tensor


@dataclass
class Batch:
    """One device's rows. In training, they are its whole share of one optimizer step."""

    tokens: Tensor  # [B, L] int64
    real: Tensor  # [B, L] bool: false at batch padding
    scored: Tensor  # [B, L] bool: real, and not part of a prompt
    index: Tensor  # [B] int64: the slot in the step's global batch (training), or the row of the split (evaluation)
    text_bytes: Tensor  # [B] int64: UTF-8 bytes of the text behind the scored tokens
    padded: bool  # whether `real` is false anywhere, known without reading a device tensor
    latents: Tensor | None = None  # [B, L, latent_dim] float16, from the latent cache
    step: int = 0  # optimizer steps taken before this batch
    step_scored: int = 0  # scored tokens of this step, over all devices
    step_real: int = 0  # real tokens of this step, over all devices
    position: Any = None  # plain values from which a stream continues after this step
    head_rows: list[int] | None = None  # each row's masked positions, counted before it goes to a GPU

    @property
    def attention_mask(self) -> Tensor | None:
        """None when nothing is padded, which lets attention take its fastest kernel."""
        return self.real if self.padded else None

    def _map(self, change: Any) -> "Batch":
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(self, **{name: change(value) for name, value in values.items() if isinstance(value, Tensor)})

    def to(self, device: Any, non_blocking: bool = False) -> "Batch":
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "Batch":
        return self._map(lambda tensor: tensor.pin_memory())

    def split(self, size: int) -> list["Batch"]:
        """Consecutive parts of at most `size` rows."""
        parts = (slice(start, start + size) for start in range(0, len(self.tokens), size))
        return [
            replace(self._map(itemgetter(rows)), head_rows=self.head_rows and self.head_rows[rows]) for rows in parts
        ]

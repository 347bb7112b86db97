"""What makes a pretrained network an MDiT."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ccdd.backbones.architecture import Architecture
from ccdd.backbones.layers import ClockEmbedding, zero_linear
from ccdd.diffusion.denoiser import Inputs


class LatentPath(nn.Module):
    """Adds the latent to each token's embedding and to the head's input, and predicts z_0 from the latter.

    Both additions start at zero and have no bias, so a dropped latent always leaves the network of tokens alone.
    """

    def __init__(self, architecture: Architecture, embedding_width: int, head_width: int) -> None:
        super().__init__()
        dim, self.parts = architecture.latent_dim, 1 + architecture.self_conditioning
        self.clock = ClockEmbedding(architecture.cond_dim)
        self.sizes = [dim * self.parts, dim * self.parts, dim, head_width]
        self.gains = zero_linear(architecture.cond_dim, sum(self.sizes))
        self.to_embedding = nn.Parameter(torch.zeros(embedding_width, dim * self.parts))
        self.to_head = nn.Parameter(torch.zeros(head_width, dim * self.parts))
        self.out = zero_linear(head_width, dim)

    def _read(self, inputs: Inputs) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The latents that were given, and the clock's gains [B, 1, ·] for each use."""
        zeros = self.to_head.new_zeros(*inputs.tokens.shape, self.out.out_features)
        given = [zeros if part is None else part for part in (inputs.latents, inputs.estimate)[: self.parts]]
        return torch.cat(given, -1), self.gains(F.silu(self.clock(inputs.latent_clock)))[:, None].split(self.sizes, -1)

    def embed(self, inputs: Inputs) -> Tensor:
        """[B, L, embedding width]."""
        latents, (gain, *_) = self._read(inputs)
        return F.linear(latents * (1 + gain), self.to_embedding)

    def finish(self, inputs: Inputs, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The head's input with the latent's part, and ẑ_0."""
        latents, (_, gain, skip, scale) = self._read(inputs)
        predicted = self.out(F.layer_norm(hidden, hidden.shape[-1:]) * (1 + scale))
        noisy = latents[..., : self.out.out_features]
        return hidden + F.linear(latents * (1 + gain), self.to_head), (predicted + skip * noisy).float()

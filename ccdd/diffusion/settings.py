"""The choices that the forward process and the loss offer. No torch is needed to check them."""

from typing import Literal

TokenNoise = Literal["mask", "uniform", "gidd"]

LatentPath = Literal["vp", "flow"]

Solver = Literal["ddpm", "ddim"]

LatentMasking = Literal["zero", "reencode"]

# A baseline predicts its tokens from the left, or all at once after some loops, with no noise in between.
Decoding = Literal["diffusion", "causal", "looped"]

TokenWeight = Literal["bound", "linear", "constant"]  # m′/m, 2(1 − t) or 1

LatentWeight = Literal["inverse_signal", "inverse_snr", "constant"]  # 1/(1 − t), t/(1 − t) or 1

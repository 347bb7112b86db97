# @package _global_
# Few-step sampling of 4x4 Sudoku grids. Add model=mdlm for the baseline.
defaults:
  - /recipe/grids
  - override /few_step: ${model}
  - override /size: pico
  - override /schedule: latent_first_long
  - override /data: grids
  - _self_

loss:
  token_weight: constant
  latent_weight: constant

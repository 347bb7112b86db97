# @package _global_
# 4x4 Sudoku grids in one or two passes. Add model=mdlm for the baseline, which gets the same arithmetic.
defaults:
  - /recipe/jumps
  - override /few_step: jumps_${model}
  - override /optimizer: muon
  - override /size: pico
  - override /data: grids
  - _self_

seq_len: 16
batch_size: 64
p_prompt: 0.0
log_every: 100
validate_every: 800
checkpoint_every: 800
ema: null
model:
  learned_positions: true
optimizer:
  lr: 8.0e-3
sampler:
  temperature: 0.3
  jumps: null
  noise_scale: 1.0

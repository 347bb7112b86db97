# @package _global_
# 4x4 Sudoku, for a CPU. Add model=ar, mdlm or looped for a baseline.
defaults:
  - /recipe/puzzle
  - override /few_step: ${model}
  - override /size: pico
  - override /schedule: latent_first_long
  - override /data: sudoku4
  - _self_

seq_len: 34
batch_size: 16
max_steps: 6000
validate_every: 1000
model:
  loops: 2

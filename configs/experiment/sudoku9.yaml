# @package _global_
# 9x9 Sudoku at the paper's scale, for 300 epochs. Add model=ar, mdlm or looped for a baseline.
defaults:
  - /recipe/puzzle
  - override /few_step: ${model}
  - override /size: tiny
  - override /schedule: latent_first_long
  - override /data: sudoku9
  - _self_

seq_len: 164
batch_size: 1024
max_steps: 29297
micro_batch_size: 256
validate_every: 1000
checkpoint_every: 1000
data:
  train_size: 100000

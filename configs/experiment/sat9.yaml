# @package _global_
# 3-SAT with 9 variables at the paper's scale, for 600 epochs. Add model=ar, mdlm or looped for a baseline.
defaults:
  - /recipe/puzzle
  - override /few_step: ${model}
  - override /size: tiny
  - override /schedule: latent_first_long
  - override /data: sat9
  - _self_

seq_len: 324
batch_size: 1024
max_steps: 58594
micro_batch_size: 256
validate_every: 1000
checkpoint_every: 1000
data:
  train_size: 100000

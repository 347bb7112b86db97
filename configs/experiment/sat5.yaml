# @package _global_
# 3-SAT with 5 variables, for a CPU. Add model=ar, mdlm or looped for a baseline.
defaults:
  - /recipe/puzzle
  - override /few_step: ${model}
  - override /size: pico
  - override /schedule: latent_first_long
  - override /data: sat5
  - _self_

seq_len: 256
batch_size: 16
max_steps: 4000
validate_every: 1000
model:
  loops: 2
size:
  depth: 2
optimizer:
  lr: 3.0e-3
validation:
  limit: 128

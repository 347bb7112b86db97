# @package _global_
# Countdown with 3 numbers, for a CPU. Add model=ar, mdlm or looped for a baseline.
defaults:
  - /recipe/puzzle
  - override /few_step: ${model}
  - override /size: nano
  - override /schedule: latent_first_long
  - override /data: countdown3
  - _self_

seq_len: 36
batch_size: 32
max_steps: 4000
validate_every: 1000
model:
  loops: 2
optimizer:
  lr: 2.0e-3

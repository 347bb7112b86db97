# @package _global_
# Countdown with 3 numbers, for a CPU. Add model=ar, mdlm or looped for a baseline.
defaults:
  - /recipe/puzzle
  - override /few_step: ${model}
  - override /size: pico
  - override /schedule: latent_first_long
  - override /data: countdown3
  - _self_

seq_len: 36
batch_size: 16
max_steps: 1500
validate_every: 1000
model:
  loops: 2

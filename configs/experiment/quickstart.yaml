# @package _global_
# What `make demo` trains: the recipe of `stories` with modern layers and Muon, and lookup latents so that nothing is downloaded.
defaults:
  - /recipe/few_step_text
  - override /optimizer: muon
  - override /few_step: ${model}
  - override /schedule: latent_first
  - _self_

layers: modern
max_steps: 1000
validate_every: 500
checkpoint_every: 500
optimizer:
  lr: 8.0e-3
  decay: wsd
  muon:
    momentum: 0.8
    lr_scale: 0.25
former:
  layers: dit
  max_steps: 2400
  validate_every: 800
  checkpoint_every: 800
  optimizer:
    name: adamw
    lr: 5.0e-3
    decay: cosine
sampler:
  steps: 32
  reveal: confidence
  time_grid: 2
  start_time: 0.6

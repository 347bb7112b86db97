# @package _global_
# What `make demo` trains: the recipe of `stories`, with lookup latents so that nothing is downloaded.
defaults:
  - /recipe/few_step_text
  - override /few_step: ${model}
  - override /schedule: latent_first
  - _self_

sampler:
  steps: 32
  reveal: confidence
  time_grid: 2
  start_time: 0.6

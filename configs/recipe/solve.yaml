# @package _global_
# What every model shares in the solve_ experiments. few_step/solve_MODEL gives each the same arithmetic.
defaults:
  - puzzle
  - _self_

layers: modern
ema: null
validate_every: 500
checkpoint_every: 250
data:
  spelling: fixed
  train_size: 1000000
  valid_size: 3000
size:
  depth: 4
optimizer:
  lr: 8.0e-3
  decay: wsd
  muon:
    momentum: 0.9
    lr_scale: 0.5
sampler:
  steps: 3

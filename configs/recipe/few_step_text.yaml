# @package _global_
defaults:
  - text
  - _self_

loss:
  token_weight: linear
  gamma_cont: 2.0

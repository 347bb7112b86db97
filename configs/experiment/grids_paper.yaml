# @package _global_
# The paper's recipe, on the budget of `grids`.
defaults:
  - /recipe/grids
  - override /size: pico
  - override /data: grids
  - _self_


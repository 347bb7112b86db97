# @package _global_
defaults:
  - solve_mmdit
  - _self_

max_steps: 3000

# @package _global_
defaults:
  - solve_mdit
  - _self_

max_steps: 3000

# @package _global_
defaults:
  - solve_ar
  - _self_

max_steps: 9000

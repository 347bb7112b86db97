# @package _global_
defaults:
  - solve_looped
  - _self_

max_steps: 2571

# @package _global_
defaults:
  - solve_mdlm
  - _self_

max_steps: 9000

# @package _global_
defaults:
  - solve_moedit
  - _self_

max_steps: 3000

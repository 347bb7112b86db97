# @package _global_
defaults:
  - solve_mdit

# @package _global_
defaults:
  - jumps_mdit

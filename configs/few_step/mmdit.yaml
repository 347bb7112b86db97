# @package _global_
defaults:
  - mdit

# @package _global_
max_steps: 3900
sampler:
  steps: 4
  reveal: spread

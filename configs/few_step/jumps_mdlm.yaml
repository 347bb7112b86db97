# @package _global_
max_steps: 3120  # a step of jumps costs 1.3 of these on characters
sampler:
  steps: 4
  reveal: spread
  temperature: 0.7

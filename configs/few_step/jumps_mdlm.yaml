# @package _global_
max_steps: 6000  # a step of jumps costs 1.2 of these on characters
loss:
  token_weight: linear  # as the joint model's plain rows have
sampler:
  steps: 4
  reveal: spread
  temperature: 0.7

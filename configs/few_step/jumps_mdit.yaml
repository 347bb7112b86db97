# @package _global_
max_steps: 2400
p_drop: 0.25
loss:
  name: jumps
sampler:
  steps: 4
  reveal: spread

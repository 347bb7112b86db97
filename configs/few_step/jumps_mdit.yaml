# @package _global_
max_steps: 2400
p_drop: 0.25
loss:
  name: jumps
sampler:
  steps: 4
  reveal: spread
  temperature: 0.6
  jumps: 2
  noise_scale: 0.75

# @package _global_
# For few steps: the latents choose the text, and the surest tokens are read off first.
p_r: 0.0
sampler:
  steps: 8
  reveal: entropy
  time_grid: tokens
  start_time: 0.5
  temperature: 0.0

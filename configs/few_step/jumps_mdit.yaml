# @package _global_
max_steps: 5000
p_drop: 0.55
loss:
  name: jumps
  gamma_cont: 0.4  # more gives better jumps, and a worse masked model
  options:
    p_jump: 0.25
    p_blank: 0.8
    p_partial: 0.55
    p_spread: 0.85
    halvings: 4
    sharpen: 2.0
sampler:
  steps: 4
  reveal: spread
  temperature: 0.7
  jumps: 1
  noise_scale: 0.9

# @package _global_
# What every model shares on puzzles. Decoding is greedy, and a diffusion model writes its surest tokens first.
p_prompt: 0.0
log_every: 100
model:
  dropout: 0.0
  learned_positions: true
loss:
  token_weight: constant
  latent_weight: constant
optimizer:
  decay: cosine
sampler:
  reveal: confidence
  start_time: 1.0
  temperature: 0.0

# @package _global_
# Tokens alone, under GIDD's mixture of mask and uniform noise.
model:
  name: gidd
  dropout: 0.0
noise: gidd
optimizer:
  decay: cosine

# @package _global_
# About 6M parameters: the paper's size for puzzles.
size:
  name: tiny
  width: 384
  depth: 3  # DiT blocks; mmdit has half as many stages, and moedit two thirds as many blocks
  heads: 12
  cond_dim: 128
optimizer:
  lr: 1.0e-3
  warmup_steps: 500

# @package _global_
# About 320M parameters in the blocks.
size:
  name: medium
  width: 1024
  depth: 24  # DiT blocks; mmdit has half as many stages, and moedit two thirds as many blocks
  heads: 16
  cond_dim: 128
optimizer:
  lr: 3.0e-4
  warmup_steps: 2500

# @package _global_
defaults:
  - paper
  - _self_

seq_len: 128
micro_batch_size: 128
optimizer:
  lr: 3.0e-4
  warmup_steps: 2500

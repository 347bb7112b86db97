# @package _global_
defaults:
  - paper
  - _self_

seq_len: 512
micro_batch_size: 32
optimizer:
  lr: 5.0e-4
  warmup_steps: 10000

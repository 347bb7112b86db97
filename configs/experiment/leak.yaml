# @package _global_
# The paper's recipe on random text. Its ppl_paper falls below the true perplexity of 8, and its ppl_bound does not.
defaults:
  - override /data: random
  - override /encoder: minilm
  - _self_

seq_len: 8
batch_size: 64
max_steps: 1000
model:
  dropout: 0.0
data:
  train_size: 8000
optimizer:
  lr: 3.0e-3
  decay: cosine

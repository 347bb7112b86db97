# @package _global_
# The budget of every model on text, for a CPU.
seq_len: 64
batch_size: 8
max_steps: 2400
log_every: 50
validate_every: 800
checkpoint_every: 800
model:
  dropout: 0.0
  learned_positions: true
tokenizer:
  name: bpe
  vocab_size: 2048
optimizer:
  lr: 5.0e-3
  decay: cosine
validation:
  limit: 128

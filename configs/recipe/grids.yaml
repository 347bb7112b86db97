# @package _global_
# The budget of every model on grids.
seq_len: 16
batch_size: 32
max_steps: 4500
p_prompt: 0.0
log_every: 100
validate_every: 1500
checkpoint_every: 1500
model:
  dropout: 0.0
  learned_positions: true
optimizer:
  decay: cosine
validation:
  limit: null
  draws: 2

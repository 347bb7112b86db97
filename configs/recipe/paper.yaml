# @package _global_
# What the paper's runs share.
batch_size: 512
max_steps: 1000000
p_prompt: 0.0
log_every: 100
validate_every: 5000
checkpoint_every: 1000
milestone_every: 100000
validation:
  limit: 6144

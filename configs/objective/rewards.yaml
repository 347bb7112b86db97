# @package _global_
# Post-trains a checkpoint on its own samples. `loss` stays the checkpoint's, for rewards.ordinary.
reward: critic
batch_size: 128
max_steps: 900
validate_every: 200
checkpoint_every: 100
ema: null
validation:
  limit: 1024
optimizer:
  name: adamw
  lr: 2.0e-4
  warmup_steps: 0
  weight_decay: 0.0
  decay: wsd

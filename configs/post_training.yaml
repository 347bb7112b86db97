# What a reward brings, wherever it is set. `loss` stays the checkpoint's, for rewards.ordinary.
batch_size: 128
max_steps: 900
validate_every: 50  # a model can peak and collapse within 200 steps
checkpoint_every: 100
ema: null
validation:
  limit: 1024
optimizer:
  name: adamw
  lr: 3.0e-5  # where few groups differ in their rewards, a higher rate unlearns
  warmup_steps: 0
  weight_decay: 0.0
  decay: wsd
by_reward:
  critic: [batch_size=256, optimizer.lr=4.0e-4, "optimizer.betas=[0.5,0.99]"]  # less momentum, as the reward moves

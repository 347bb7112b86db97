# @package _global_
max_steps: 1500  # of three passes
p_drop: 0.1
model:
  memory: true
loss:
  name: rollout
  options:
    through: true

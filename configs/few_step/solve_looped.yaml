# @package _global_
max_steps: 1286  # of 3.5 loops on average
loss:
  name: loops

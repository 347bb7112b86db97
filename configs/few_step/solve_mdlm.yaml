# @package _global_
max_steps: 4500

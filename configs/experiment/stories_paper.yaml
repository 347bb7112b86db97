# @package _global_
# The paper's recipe, on the budget of `stories`.
defaults:
  - /recipe/text
  - override /encoder: minilm
  - _self_

max_steps: 3200
p_prompt: 0.0
data:
  train_size: 4000

# @package _global_
# The paper's recipe, on the budget of `ptb` and with its lookup latents.
defaults:
  - /recipe/text
  - override /data: ptb
  - _self_

p_prompt: 0.0

# @package _global_
# The paper's recipe, on the budget of `ptb` and with its lookup latents.
defaults:
  - /recipe/text
  - override /data: ptb
  - _self_

p_prompt: 0.0
# Packed text has no absolute positions. With them, and at the rate of `stories`, MDLM stays at the unigram.
model:
  learned_positions: false
optimizer:
  lr: 1.0e-3

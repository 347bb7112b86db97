# @package _global_
# Few-step sampling on the Penn Treebank, with lookup latents. Add model=mdlm for the baseline.
defaults:
  - /recipe/few_step_text
  - override /few_step: ${model}
  - override /schedule: latent_first
  - override /data: ptb
  - _self_

# Packed text has no absolute positions. With them, and at the rate of `stories`, MDLM stays at the unigram.
model:
  learned_positions: false
optimizer:
  lr: 1.0e-3

# @package _global_
# Few-step sampling on the Penn Treebank, with lookup latents. Add model=mdlm for the baseline.
defaults:
  - /recipe/few_step_text
  - override /few_step: ${model}
  - override /schedule: latent_first
  - override /data: ptb
  - _self_

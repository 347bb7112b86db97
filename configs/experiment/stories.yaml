# @package _global_
# Few-step sampling of stories, with contextual latents. Add model=mdlm for the baseline.
defaults:
  - /recipe/few_step_text
  - override /few_step: ${model}
  - override /schedule: latent_first
  - override /encoder: minilm
  - _self_

max_steps: 3200
data:
  train_size: 4000
encoder:
  layer: 1
  projection: whiten

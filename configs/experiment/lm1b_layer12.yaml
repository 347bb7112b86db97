# @package _global_
# The encoder-layer ablation: lm1b_mdit with targets from layer 12 of 28.
defaults:
  - /recipe/lm1b
  - override /model: mdit
  - override /encoder: qwen3
  - override /size: small
  - override /data: lm1b
  - _self_

encoder:
  layer: 12

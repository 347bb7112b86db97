# @package _global_
# CCDD-MoEDiT on OpenWebText, with Qwen3-Embedding's last layer.
defaults:
  - /recipe/owt
  - override /model: moedit
  - override /encoder: qwen3
  - override /size: small
  - override /data: owt
  - _self_

model:
  active_experts: 2
latent_path: flow
optimizer:
  decay: cosine

# @package _global_
# CCDD-MDiT on LM1B, with Qwen3-Embedding's last layer.
defaults:
  - /recipe/lm1b
  - override /model: mdit
  - override /encoder: qwen3
  - override /size: small
  - override /data: lm1b
  - _self_

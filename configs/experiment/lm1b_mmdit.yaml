# @package _global_
# CCDD-MMDiT on LM1B, with Qwen3-Embedding's last layer.
defaults:
  - /recipe/lm1b
  - override /model: mmdit
  - override /encoder: qwen3
  - override /size: small
  - override /data: lm1b
  - _self_

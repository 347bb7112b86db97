# @package _global_
# MDLM on LM1B, with Qwen's tokenizer.
defaults:
  - /recipe/lm1b
  - override /model: mdlm
  - override /encoder: qwen3
  - override /size: small
  - override /data: lm1b
  - _self_

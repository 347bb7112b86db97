# @package _global_
# MDLM on OpenWebText, with Qwen's tokenizer.
defaults:
  - /recipe/owt
  - override /model: mdlm
  - override /encoder: qwen3
  - override /size: small
  - override /data: owt
  - _self_

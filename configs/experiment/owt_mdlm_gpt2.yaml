# @package _global_
# MDLM on OpenWebText, with GPT-2's tokenizer.
defaults:
  - /recipe/owt
  - override /model: mdlm
  - override /encoder: lookup
  - override /size: small
  - override /data: owt
  - _self_

tokenizer:
  name: openai-community/gpt2

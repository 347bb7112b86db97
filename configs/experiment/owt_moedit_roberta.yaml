# @package _global_
# CCDD-MoEDiT on OpenWebText, with RoBERTa, whose tokenizer splits text as GPT-2's does.
defaults:
  - /recipe/owt
  - override /model: moedit
  - override /encoder: roberta
  - override /size: small
  - override /data: owt
  - _self_

model:
  active_experts: 2
latent_path: flow
optimizer:
  decay: cosine
latent_masking: reencode

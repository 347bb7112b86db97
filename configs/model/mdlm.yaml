# @package _global_
# Masked diffusion on tokens alone. It takes the tokenizer of `encoder`, but not its weights.
model:
  name: mdlm
  dropout: 0.0
loss:
  token_weight: bound
optimizer:
  decay: cosine

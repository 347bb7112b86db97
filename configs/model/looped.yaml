# @package _global_
# The looped transformer, for prompt and answer pairs. It writes the whole answer after `steps` runs of its blocks.
model:
  name: looped
  dropout: 0.0
optimizer:
  decay: cosine
sampler:
  steps: ${model.loops}

# @package _global_
# The true bound on the Penn Treebank: the encoder's latent is mostly a second target. Add model=mdlm or ar for a baseline.
defaults:
  - /recipe/text
  - override /optimizer: muon
  - override /encoder: minilm
  - override /data: ptb
  - _self_

layers: modern
batch_size: 16
max_steps: 2400
p_prompt: 0.0
p_drop: 0.98
ema: null
model:
  learned_positions: false
encoder:
  layer: 4
  projection: whiten
loss:
  token_weight: linear
  latent_weight: constant
  gamma_dropped: 0.5
optimizer:
  lr: 8.0e-3
  decay: wsd
  muon:
    momentum: 0.8
    lr_scale: 0.25

# @package _global_
# What a jumping model and its baseline share.
layers: modern
model:
  dropout: 0.0
optimizer:
  decay: wsd
  muon:
    momentum: 0.9
    lr_scale: 0.5

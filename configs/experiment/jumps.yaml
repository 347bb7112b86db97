# @package _global_
# Text in one to four passes, for a CPU. Add model=mdlm for the baseline, which gets the same arithmetic.
defaults:
  - /recipe/jumps
  - override /few_step: jumps_${model}
  - override /optimizer: muon
  - override /data: ptb
  - _self_

seq_len: 64
batch_size: 32
log_every: 100
validate_every: 800
checkpoint_every: 400
ema: null
size:
  depth: 4
tokenizer:
  name: chars
  vocab_size: 1024
optimizer:
  lr: 8.0e-3

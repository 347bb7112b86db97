# @package _global_
# Jumps on LM1B at the paper's size and budget. Not run. Add model=mdlm for the baseline.
defaults:
  - /recipe/lm1b
  - /recipe/jumps
  - override /few_step: jumps_${model}
  - override /optimizer: muon
  - override /encoder: qwen3
  - override /size: small
  - override /data: lm1b
  - _self_

max_steps: 1000000

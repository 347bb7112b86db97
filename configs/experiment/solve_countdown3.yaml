# @package _global_
# Countdown with 3 numbers in 3 passes, for a CPU. Add model=ar, mdlm or looped for a baseline.
defaults:
  - /recipe/solve
  - override /few_step: solve_long_${model}
  - override /optimizer: muon
  - override /data: countdown3
  - _self_

batch_size: 64

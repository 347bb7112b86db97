# @package _global_
# 3-SAT with 5 variables in 3 passes, for a CPU. Add model=ar, mdlm or looped for a baseline.
defaults:
  - /recipe/solve
  - override /few_step: solve_${model}
  - override /optimizer: muon
  - override /data: sat5
  - _self_

batch_size: 32

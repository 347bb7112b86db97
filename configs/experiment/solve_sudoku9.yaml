# @package _global_
# 9x9 Sudoku in 8 passes, for a CPU. Add model=ar, mdlm or looped for a baseline.
defaults:
  - /recipe/solve
  - override /few_step: solve_${model}
  - override /optimizer: muon
  - override /data: sudoku9
  - _self_

batch_size: 16
sampler:
  steps: 8

# @package _global_
task:
  name: puzzles
  split: test  # or valid, for tuning
  limit: null  # problems; null is all
  shots: 3  # the examples that an outside model is shown
  ablations: false  # also solve with the latent, and the memory, dropped or swapped for another problem's
steps: [1, 2, 3, 8, 20]  # for model=looped, loops

# null is the checkpoint's own setting.
guidance: null
solver: null
reveal: null
time_grid: null
start_time: null
temperature: null

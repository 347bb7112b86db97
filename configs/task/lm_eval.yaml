# @package _global_
task:
  name: lm_eval
  tasks: null  # lm-eval's names: one, or a list
  include_path: null  # a folder of your own task files
  limit: null  # examples of each task; null is all
  num_fewshot: null  # null is the task's own
  new_tokens: null  # to generate; null is the task's own
  draws: 128  # noise draws for a diffusion model's likelihood
  run_code: false  # allow tasks that run generated code, which lm-eval does without a sandbox

# For generation. null is the checkpoint's own setting.
steps: null  # an outside model takes one for each token
guidance: null
reveal: null
block_size: null
eos_penalty: null

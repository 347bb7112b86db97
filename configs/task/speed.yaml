# @package _global_
task:
  name: speed
  model: [mdlm, mdit, mmdit, moedit]  # without a checkpoint: one or a list, also given as model=
  size: small  # likewise
  vocab_size: 151670  # likewise; this is Qwen3's, with a mask
  block_length: null  # likewise; a block model is also timed without its cache
  train_batch: null  # sequences; null makes 1,024 tokens on a CPU and 16,384 on a GPU
  sample_batch: null  # null makes 512 and 4,096
  repeats: 3  # timings, after one that is not counted
  baseline: true  # also time logits at every position, without compiling or a fused optimizer
  compile: auto  # as trainer.compile
  experts: auto  # as trainer.experts
steps: 8
guidance: 1.5  # for the joint models
reveal: null

# @package _global_
# Ancestral sampling wastes steps on a short sequence.
sampler:
  steps: 8
  reveal: even

# @package _global_
# SMILES in few passes, for a CPU: add data.train=FILE. `checkpoint=<this run> reward=critic` then post-trains it.
defaults:
  - jumps
  - override /data: text
  - _self_

seq_len: 24
batch_size: 64
budget: 2400
p_prompt: 0.0
data:
  layout: rows
model:
  learned_positions: true
sampler:
  steps: 2
  temperature: 0.8
by_model:
  mdit mmdit moedit: [objective=jumps, sampler.jumps=1, sampler.noise_scale=0.9, sampler.temperature=0.3]

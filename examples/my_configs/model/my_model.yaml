# @package _global_
# MDiT's tokens and latents, with the backbone and the objective of my_ideas.py.
model:
  name: mdit
  backbone: convolutions
  options:
    kernel_size: 9
loss:
  name: z_loss
  options:
    z_weight: 1.0e-3

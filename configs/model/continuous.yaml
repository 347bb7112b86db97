# @package _global_
# Diffusion on the latents alone. The tokens are read off in the last step, so their latents are never hidden.
model:
  name: continuous
p_r: 0.0
p_drop: 0.0

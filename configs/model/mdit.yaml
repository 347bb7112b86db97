# @package _global_
# CCDD in one stream: the latent is added to the token's embedding.
model:
  name: mdit

# The latents form while the tokens are still masked. A model without latents ignores this.
lag: 3.0  # the masked share is 1 - (1 - t)^lag
latent_scale: 0.25  # below 1, the latents decide the text over several steps, not within the first

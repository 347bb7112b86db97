# One clock for tokens and latents.
lag: 1.0
latent_scale: 1.0

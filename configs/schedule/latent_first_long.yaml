# A lag so long that the latents are nearly clean before the first token appears. It suits short, rigid texts.
lag: 16.0
latent_scale: 0.25

"""Diffusion language models that denoise tokens and latents together."""

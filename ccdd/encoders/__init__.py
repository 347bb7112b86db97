"""Frozen targets for the latent process, and their cache."""

"""Checkpoints of other diffusion codebases, converted to our own networks."""

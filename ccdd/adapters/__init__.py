"""Models from anywhere, behind the one denoiser interface. docs/outside-models.md lists them."""

"""Models of the transformers library, behind the denoiser interface. docs/outside-models.md lists them."""

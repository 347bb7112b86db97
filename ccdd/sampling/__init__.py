"""The one denoising loop, with its reveal rules and guidance."""

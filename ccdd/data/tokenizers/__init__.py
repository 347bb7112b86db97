"""Pretrained tokenizers, and those fitted on the training text."""

"""Reading, tokenizing, packing and batching."""

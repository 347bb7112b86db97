# The paper's encoder. It was trained to be cut short, so the latent is its first dimensions.
name: Qwen/Qwen3-Embedding-0.6B
projection: truncate

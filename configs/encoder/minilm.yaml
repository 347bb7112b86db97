# Small enough for a CPU. Its tokenizer lowercases.
name: sentence-transformers/all-MiniLM-L6-v2
projection: pca

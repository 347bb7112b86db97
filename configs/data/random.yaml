# Each text is seq_len words, drawn uniformly from eight, so the true perplexity is 8.
kind: random
train_size: 4000  # texts to train on
valid_size: 500  # texts to validate on, drawn independently
seed: 0  # chooses the texts

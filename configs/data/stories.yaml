# Generated stories whose true entropy is known. A story has seq_len // 8 sentences.
kind: stories
train_size: 20000  # stories to train on
valid_size: 1000  # stories to validate on, drawn independently
seed: 0  # chooses the stories; the run's seed only orders them

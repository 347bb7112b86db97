# Generated few-shot prompts: animals and countries, under labels that change from one document to the next.
kind: few_shot
train_size: 20000  # documents to train on
valid_size: 200  # documents to validate on, drawn independently
seed: 0  # chooses the documents

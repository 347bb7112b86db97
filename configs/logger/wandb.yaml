# Weights & Biases, with sample tables, beside metrics.csv.
name: wandb
project: ccdd
entity: null
group: null
offline: false

# Validation perplexity by step, from the metrics.csv of each run. The first run is the baseline.
name: curves

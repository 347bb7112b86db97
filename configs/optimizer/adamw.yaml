# The paper's optimizer.
name: adamw

"""What `ccdd.load` returns, from a checkpoint, an export or an outside model, and the files that store it."""

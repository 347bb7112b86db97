# Muon for the blocks' matrices, and AdamW for the rest. Both take optimizer.lr and optimizer.weight_decay.
name: muon
muon:
  momentum: 0.95
  lr_scale: 1.0  # the matrices' rate, as a share of optimizer.lr

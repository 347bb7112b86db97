# Held-out token loss against latent loss, for runs on different encoder layers.
name: layers
limit: 1024  # sequences; null is all

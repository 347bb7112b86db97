"""The networks, assembled from one set of layers."""

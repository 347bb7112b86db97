"""In-context learning and its biases. docs/icl.md has the method."""

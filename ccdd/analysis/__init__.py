"""Studies of what a network knows: hidden-state probing, and in-context learning."""

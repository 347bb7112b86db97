"""Text from the user's files and from the hub."""

"""When and where a model knows that it will be right. docs/probing.md has the method."""

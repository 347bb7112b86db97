"""The tasks behind `ccdd evaluate`, and their tables and plots."""

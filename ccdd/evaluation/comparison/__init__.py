"""Comparisons of runs over their seeds. docs/comparisons.md says what each figure means."""

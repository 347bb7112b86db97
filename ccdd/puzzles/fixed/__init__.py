"""`data.spelling=fixed`: rows in which each position always holds the same part of a problem."""

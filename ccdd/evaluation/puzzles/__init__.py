"""Puzzle accuracy."""

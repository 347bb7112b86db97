"""Figures that both training and evaluation report."""

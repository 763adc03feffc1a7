"""Scores of a predicted structure. NumPy only."""

"""Experiments that show the trainer learning, through its own commands."""

"""Figures for how well a run survives: `python -m utils.stress`."""

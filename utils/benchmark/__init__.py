"""Timing the product: `python -m utils.benchmark --help`."""

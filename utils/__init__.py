"""Scripts that run from a checkout and are not installed: `python -m utils.NAME`."""

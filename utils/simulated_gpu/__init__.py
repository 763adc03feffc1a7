"""A simulated GPU, on which the GPU path runs without a card: `python -m utils.simulated_gpu --help`."""

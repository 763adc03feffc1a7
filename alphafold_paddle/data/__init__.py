"""From a dataset's files to the model's inputs and labels. NumPy only."""

"""Weights on disk: DeepMind's `.npz` and HelixFold's `.pdparams`."""

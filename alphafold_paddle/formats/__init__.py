"""Readers and writers of users' files. NumPy only."""

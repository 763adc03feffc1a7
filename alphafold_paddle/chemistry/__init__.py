"""Residues, atoms and their ideal geometry. NumPy only."""

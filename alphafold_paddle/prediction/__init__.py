"""`predict`: `targets` reads the inputs, `folding` runs the model, and `results` writes what it gives."""

"""Saving a run and going on with it: `shelf` is the folder, `saver` writes to it, and `resume` reads from it."""

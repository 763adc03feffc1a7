"""The hot operations and the precision policy. `plain` states the mathematics; `cpu` and `gpu` are its twins."""

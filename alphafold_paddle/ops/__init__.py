"""The hot operations and the precision policy. `plain` states the mathematics; `cpu` is its fused twin."""

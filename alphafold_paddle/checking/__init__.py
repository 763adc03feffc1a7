"""`check`: whether this machine, or this launch of ranks, computes what one CPU process computes."""

"""What the layouts cost on real ranks, and what the planner says of them."""

"""What a step will cost: `flops`, `memory`, `traffic` and `timing` each estimate one thing, and `plan` compares."""

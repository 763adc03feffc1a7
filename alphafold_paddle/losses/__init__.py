"""Every loss, as a pure fp32 function of the model's outputs and the labels (1.9)."""

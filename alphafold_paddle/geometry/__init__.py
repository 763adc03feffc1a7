"""Frames, distances and the placing of atoms, on tensors. Always fp32."""

"""Proving the Triton kernels without Paddle."""

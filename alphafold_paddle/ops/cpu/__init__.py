"""The fused CPU back end: C++ in `csrc/`, compiled on first use and called through ctypes."""

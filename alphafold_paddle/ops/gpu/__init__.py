"""The Triton kernels. Only `backend` knows of Paddle: the rest takes `Buffer`s, and runs under any framework."""

"""Triton kernels for the inner loops. The torch code in `maths` is their reference."""

"""Triton kernels for the inner loops. Each computes the same as a torch function in `maths`."""

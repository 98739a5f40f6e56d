"""Kernels whose PTX is Triton's work and not ours, and the means to compile and launch them."""

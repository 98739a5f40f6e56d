"""The matmul kernels: a Python description beside the CUDA source of each architecture."""

"""The kernels around the two matmuls of a mixture of experts."""

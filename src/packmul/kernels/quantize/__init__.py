"""The kernels that round activations, and that widen activations or weights to 16 bits."""

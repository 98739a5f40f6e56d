"""packmul beside the other matmuls that are installed."""

"""Low-bit matrix multiplication for LLM inference on NVIDIA GPUs."""

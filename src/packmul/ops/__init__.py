"""Matrix products: checks, the CPU and GPU paths, and registration with torch."""

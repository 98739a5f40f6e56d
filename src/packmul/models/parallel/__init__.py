"""Tensor and expert parallelism: each rank keeps a shard of the model."""

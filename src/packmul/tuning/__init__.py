"""Warm-up, tuning, and the timer that they share with the benchmarks."""

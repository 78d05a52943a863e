"""Benchmarks of speed, against other libraries and against the hardware's peak."""

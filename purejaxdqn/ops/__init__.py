"""Matmuls, convolutions and loops in the forms that XLA runs fastest.

Each docstring names the plain JAX expression that its function replaces, and tests/ops/ holds the
two equal, in values and gradients.
"""

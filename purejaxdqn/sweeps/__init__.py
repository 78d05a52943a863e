"""Hyperparameter sweeps: grid search and random search."""

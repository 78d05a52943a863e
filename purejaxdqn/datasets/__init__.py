"""Logged transitions: reading them from files, arrays or Minari, and validating them."""

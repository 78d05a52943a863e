"""Q-networks: layers, heads, normalisation, and the `QFunction` that combines them."""

"""Using a trained policy: load it, evaluate it, export it, and render an episode."""

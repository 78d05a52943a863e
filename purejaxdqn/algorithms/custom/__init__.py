"""Custom environments, networks, optimisers and losses, passed as Python objects."""

"""The `Env` protocol, the built-in environments, and an adapter for each environment library."""

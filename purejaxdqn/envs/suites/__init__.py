"""The adapters for other JAX suites. Each module imports its suite, an optional dependency."""

"""The command line: flags and printed output. JAX is imported only after the flags are valid."""

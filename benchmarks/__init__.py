"""The source of every measurement in the docs: `benchmarks.speed`, `.learning`, `.validation`."""

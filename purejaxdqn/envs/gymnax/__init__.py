"""The adapters for gymnax environments, which are compiled into the training loop."""

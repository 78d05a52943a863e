"""DQN in pure JAX: many seeds at once, and honest statistics over them."""

import lazy_loader

__version__ = "0.3.0"

# The public names are in __init__.pyi. They load lazily, because importing JAX takes seconds.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

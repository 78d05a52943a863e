"""The stateful random number generators that an environment or its module may hold."""

import random
from typing import Any

import numpy as np

GENERATOR_TYPES = (np.random.Generator, np.random.RandomState, random.Random)


def reseed_generator(generator: Any, seed: np.random.SeedSequence) -> None:
    """Reseed `generator`, an instance of `GENERATOR_TYPES`, from `seed`.

    The object is modified in place, so that every reference to it is affected.
    """
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(int(seed.generate_state(1)[0]))

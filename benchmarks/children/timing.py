"""The timing of a jitted train function, which is the same for purejaxdqn and for rejax."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def time_train_function(train: Callable[..., Any], keys: jax.Array) -> tuple[Any, dict[str, float]]:
    """Compile and run `vmap(train)(keys)`.

    Returns:
        Its result, and the seconds `compile_s` and `train_s`.
    """

    def train_single(keys: jax.Array) -> Any:  # faster than a vmap of size 1
        return jax.tree.map(lambda x: jnp.expand_dims(x, 0), train(keys[0]))

    start_time = time.perf_counter()
    compiled = jax.jit(train_single if len(keys) == 1 else jax.vmap(train)).lower(keys).compile()
    ready_time = time.perf_counter()
    result = jax.block_until_ready(compiled(keys))
    end_time = time.perf_counter()
    return result, {"compile_s": ready_time - start_time, "train_s": end_time - ready_time}

"""Print one JSON line: the machine, JAX's backend, and the peak FLOP/s of a float32 matmul."""

import json
import time

import jax
import jax.numpy as jnp

from purejaxdqn.ops.matmul import matmul
from purejaxdqn.runtime.machine import describe_machine

REPEAT_COUNT = 10


def measure_flops(size: int) -> float:
    """Return the FLOP/s of one matmul of two (size, size) matrices."""
    x, jitted_matmul = jnp.ones((size, size)), jax.jit(matmul)
    start_time = time.perf_counter()
    jitted_matmul(x, x).block_until_ready()
    return 2 * size**3 / (time.perf_counter() - start_time)


backend = jax.default_backend()
sizes = (512, 1024, 2048) if backend == "cpu" else (4096, 8192)
device_flops = max(measure_flops(size) for size in sizes for _ in range(REPEAT_COUNT))
peak_flops = device_flops * jax.local_device_count()
print(json.dumps(describe_machine() | {"backend": backend, "peak_flops": peak_flops}))

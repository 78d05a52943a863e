"""Selection of the backend: XLA, or a generated Triton kernel for each loop."""

import contextlib
import dataclasses
import functools
import importlib.util
from typing import Any

import jax
import jax.numpy as jnp

from purejaxdqn.algorithms.base import Algorithm
from purejaxdqn.algorithms.dqn import DQN
from purejaxdqn.algorithms.state import State
from purejaxdqn.config.hyper import Hyper
from purejaxdqn.config.settings import Config
from purejaxdqn.envs.base import EnvSpec
from purejaxdqn.envs.evaluation_env import combine_resources
from purejaxdqn.errors import InputError, format_install_hint

MIN_COMPUTE_CAPABILITY = 80  # the first with TF32
# The GPU generations on which the kernel was measured to be faster than XLA, with compile time.
MEASURED_COMPUTE_CAPABILITIES: tuple[int, ...] = ()


def apply_backend(algorithm: Algorithm, config: Config) -> Algorithm:
    """Return `algorithm` on the backend that `config.backend` selects.

    Raises:
        InputError: if the backend is triton, and a component or the machine does not support it.
    """
    spec = combine_resources(algorithm.agent.env, algorithm.agent.eval_env).spec
    if config.backend == "triton":
        check_triton_support(config, spec)
        return fuse_algorithm(algorithm, Hyper.of(config), find_triton_target())
    if config.backend == "auto" and get_compute_capability() in MEASURED_COMPUTE_CAPABILITIES:
        with contextlib.suppress(InputError):
            check_triton_support(config, spec)
            return fuse_algorithm(algorithm, Hyper.of(config), find_triton_target())
    return algorithm


def get_compute_capability() -> int | None:
    """Return the default device's compute capability, such as 90, or None without an NVIDIA GPU."""
    device: Any = jax.config.jax_default_device or jax.local_devices()[0]
    device = jax.local_devices(backend=device)[0] if isinstance(device, str) else device
    is_nvidia = device.platform == "gpu" and "cuda" in device.client.platform_version
    return int(device.compute_capability.replace(".", "")) if is_nvidia else None


def check_triton_support(config: Config, spec: EnvSpec) -> None:
    """Raise `InputError` if `config` or `spec` needs a component that the kernel lacks."""
    unsupported = {
        "an environment that steps in Python": spec.is_on_host,
        "image observations, which need convolutions": spec.has_images,
        "`pqn`": config.pqn,
        "`offline`": config.offline,
        "`prioritized`": config.prioritized,
        "`noisy`": config.noisy,
        "`frame_stack`": config.frame_stack > 1,
        "`recurrent`": config.recurrent,
        "`ensemble_size`": config.ensemble_size > 1,
        f"`head` {config.head}": config.head != "scalar",
        "`precision` bfloat16": config.precision == "bfloat16",
    }
    for component, is_used in unsupported.items():
        if is_used:
            raise InputError(f"`backend` triton does not support {component}; use `backend` xla")


def find_triton_target() -> int | None:
    """Return the compute capability to compile for, or None for Triton's interpreter.

    Raises:
        InputError: if there is no suitable GPU, or jax-triton is not installed.
    """
    if importlib.util.find_spec("triton"):
        import triton

        if triton.knobs.runtime.interpret:
            return None
    if (capability := get_compute_capability() or 0) < MIN_COMPUTE_CAPABILITY:
        raise InputError(
            "`backend` triton needs an NVIDIA GPU of compute capability 8.0 or more, and the cuda "
            f"extra, but JAX's device is {jax.local_devices()[0].device_kind}; use `backend` xla"
        )
    if not importlib.util.find_spec("jax_triton"):
        hint = format_install_hint("jax-triton", "flatbuffers")
        raise InputError(f"`backend` triton needs jax-triton; {hint}")
    return capability


def fuse_algorithm(algorithm: Algorithm, hyper: Hyper, compute_capability: int | None) -> DQN:
    """Return `algorithm` with its training and evaluation loops as Triton kernels.

    Args:
        algorithm: a `DQN` on the XLA backend.
        hyper: any values of the traced settings.
        compute_capability: a result of `find_triton_target`.

    Raises:
        InputError: if a loop has an unsupported primitive. Both loops are translated here, so
            that the error precedes any compilation.
    """
    from purejaxdqn.ops.fused.call import fuse

    assert isinstance(algorithm, DQN)
    compile_loop = functools.partial(fuse, compute_capability=compute_capability)
    agent = dataclasses.replace(algorithm.agent, compile_loop=compile_loop)
    fused = dataclasses.replace(algorithm, agent=agent)

    def trace_loops(state: State) -> None:
        fused.advance(2, hyper, state, state.step)
        fused.measure(hyper, state, jnp.bool_(True))

    jax.eval_shape(trace_loops, jax.eval_shape(algorithm.init, jax.random.key(0)))
    return fused

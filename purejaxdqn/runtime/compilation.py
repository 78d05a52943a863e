"""Compile a program's `init`, `advance` and `measure` for a group of seeds, with a cache."""

import dataclasses
import functools
from collections.abc import Callable, Container
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from purejaxdqn.algorithms.metrics import Metrics
from purejaxdqn.algorithms.program import Program
from purejaxdqn.algorithms.random_streams import make_agent_key
from purejaxdqn.config.encoders import LARGE_ENCODERS
from purejaxdqn.config.hyper import TRACED_SETTINGS, Hyper
from purejaxdqn.config.settings import SETTINGS, Config
from purejaxdqn.ops import large_convolutions
from purejaxdqn.runtime.signals import raise_if_interrupted

# These were measured on CPUs only, so other devices keep XLA's defaults.
CPU_COMPILER_OPTIONS: dict[str, Any] = {
    # Each core trains separate seeds, so operations need no extra buffers to run concurrently.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_cpu_prefer_vector_width": 512,  # XLA's default leaves half of AVX-512 unused
    "xla_backend_optimization_level": 1,  # equally fast kernels, in a third less compile time
    "xla_cpu_copy_insertion_use_region_analysis": True,  # fewer copies of the weights in a loop
}
CPU_INIT_COMPILER_OPTIONS: dict[str, Any] = {"xla_backend_optimization_level": 0}  # it runs once

# Runs that differ only in these have the same shapes and logging steps, and can train together.
PER_RUN_SETTINGS = ("seed", "solved_at")
# No compiled function depends on these.
HOST_SETTINGS = (*PER_RUN_SETTINGS, "seeds", "total_steps", "log_every", "eval_every", "init_from")


class Compiled(NamedTuple):
    """A program's functions. Their arrays, except scalars, have a leading axis of a group's seeds.

    Attributes:
        init: maps base seeds and seed indices to the initial state.
        advance: as `Program.advance(hyper, state, stop_step)`. It donates `state`.
        measure: as `Program.measure(hyper, state, should_evaluate)`, without a replay buffer.
        to_device: transfers a pytree from the host, with the sharding that the others expect.
    """

    init: Callable[[np.ndarray, np.ndarray], Any]
    advance: Callable[[Hyper, Any, np.int32], Any]
    measure: Callable[[Hyper, Any, np.bool_], tuple[Any, Metrics]]
    to_device: Callable[[Any], Any]


@dataclasses.dataclass(frozen=True)
class _CacheKey:
    """Carries a program through `lru_cache`. Equal `identity` means identical compiled code."""

    program: Program = dataclasses.field(compare=False)
    identity: tuple[Any, ...]


def compile_for_group(
    program: Program, width: int, device_count: int = 1, round_count: int | None = None
) -> Compiled:
    """Compile `program`, or reuse a recent compilation of an equivalent one.

    Args:
        program: the functions to compile.
        width: the number of seeds on each device.
        device_count: the number of local devices to shard the seeds over.
        round_count: the rounds in one call of `advance`; by default, from `Program.make_blocks`.

    Raises:
        KeyboardInterrupt: if a signal arrives meanwhile.
    """
    settings = get_settings_except(program.config, (*TRACED_SETTINGS, *HOST_SETTINGS))
    # A custom component may be mutated between two runs, and the callbacks of a host environment
    # refer to one program's instances. In both cases, only that program can reuse the code.
    has_custom_components = any(component is not None for component in program.custom)
    program_id = id(program) if has_custom_components or program.env.spec.is_on_host else None
    key = _CacheKey(program, (settings, program_id, jax.enable_x64.value))
    # A cached program would keep its dataset in memory after the run.
    compile_program = _compile.__wrapped__ if program.config.dataset else _compile
    return compile_program(
        key, width, device_count, round_count or program.make_blocks().round_count
    )


def get_settings_except(config: Config, names: Container[str]) -> tuple[Any, ...]:
    """Return the values of the settings of `config` that are not in `names`, as a hashable key."""
    return tuple(getattr(config, name) for name in SETTINGS if name not in names)


def stack_trees(trees: list[Any]) -> Any:
    """Stack the corresponding leaves of `trees` along a new leading axis, on the host."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


@functools.lru_cache(maxsize=16)
def _compile(key: _CacheKey, width: int, device_count: int, round_count: int) -> Compiled:
    program, group_size = key.program, width * device_count
    mesh = Mesh(np.array(jax.local_devices()[:device_count]), ("seeds",))
    by_seed, replicated = PartitionSpec("seeds"), PartitionSpec()
    sharding = NamedSharding(mesh, by_seed)
    to_device = functools.partial(jax.device_put, device=sharding)
    jit = functools.partial(jax.jit, out_shardings=sharding)

    def shard_seeds(function: Callable[..., Any], *in_specs: PartitionSpec) -> Callable[..., Any]:
        if device_count == 1:
            return function
        # Seeds never interact, so each device runs the single-device program on its shard.
        return jax.shard_map(
            function,
            mesh=mesh,
            in_specs=(*in_specs, *[replicated] * len(shared)),
            out_specs=by_seed,
            check_vma=False,
        )

    def init_seeds(base_seeds: Array, seed_indices: Array, data: Any = None) -> Any:
        init = program.bind_data(data).init
        return jax.vmap(lambda *seeds: init(make_agent_key(*seeds)))(base_seeds, seed_indices)

    # A dataset is a last argument, because XLA would copy a captured array into each executable.
    shared = () if program.dataset is None else (program.load_data(),)
    shared = jax.device_put(shared, NamedSharding(mesh, replicated))

    example_seeds = to_device(np.zeros(group_size, np.uint32))
    example_hyper = to_device(stack_trees([Hyper.of(program.config)] * group_size))
    init = jit(shard_seeds(init_seeds, by_seed, by_seed))
    lowered_init = init.lower(example_seeds, example_seeds, *shared)
    state_shapes = jax.tree.map(lambda x: x.update(sharding=sharding), lowered_init.out_info)

    def lower(
        get_method: Callable[[Program], Any], state: Any, scalar: np.generic, **options: Any
    ) -> Any:
        def call_seeds(hyper: Hyper, state: Any, argument: Array, data: Any = None) -> Any:
            method = get_method(program.bind_data(data))
            return program.vmap_seeds(method, width)(hyper, state, argument)

        raise_if_interrupted()
        sharded = shard_seeds(call_seeds, by_seed, by_seed, replicated)
        return jit(sharded, **options).lower(example_hyper, state, scalar, *shared)

    is_cpu = mesh.devices[0].platform == "cpu"
    init_options = CPU_INIT_COMPILER_OPTIONS if is_cpu else {}
    options = _get_cpu_compiler_options(program.config) if is_cpu else {}
    # XLA compiles each function in a thread, while this thread traces the next.
    pool = ThreadPoolExecutor(max_workers=2)
    init_future = pool.submit(lowered_init.compile, init_options)
    lowered_advance = lower(
        lambda bound: functools.partial(bound.advance, round_count),
        state_shapes,
        np.int32(0),
        donate_argnums=1,
    )
    advance_future = pool.submit(lowered_advance.compile, options)
    lowered_measure = lower(
        lambda bound: bound.measure, program.replace_replay(state_shapes, None), np.False_
    )
    measure_future = pool.submit(lowered_measure.compile, options)
    pool.shutdown(wait=False)
    futures = init_future, advance_future, measure_future
    while wait(futures, timeout=0.1).not_done:
        raise_if_interrupted()

    def bind_shared(function: Any) -> Any:
        return (lambda *arguments: function(*arguments, *shared)) if shared else function

    init, advance, measure = (bind_shared(future.result()) for future in futures)
    return Compiled(init, advance, measure, to_device)


def _get_cpu_compiler_options(config: Config) -> dict[str, Any]:
    if config.encoder in LARGE_ENCODERS and config.precision != "bfloat16":
        return CPU_COMPILER_OPTIONS | large_convolutions.XLA_OPTIONS
    return CPU_COMPILER_OPTIONS

"""Time a population's loop over `make_trainer`'s `step` against `jit(vmap(make_train))`.

The loop is that of the recipe for population-based training: each member has its own learning
rate, and copies another's learner after every interval. The two alternate, after compilation.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from purejaxdqn import Config, Hyper, make_train, make_trainer

POPULATION_SIZE = 16
REPEAT_COUNT = 9
CONFIGS = {
    "recipe": Config.from_preset("tuned", log_every=5_000, eval_every=5_000, lr_decay_steps=0),
    "default": Config(total_steps=8_000, learning_starts=400),
}


def make_population_loop(config: Config) -> Callable[[Any, Any], Any]:
    """Return a Python loop that trains a population from its keys and learning rates."""
    trainer, hyper = make_trainer(config), Hyper.of(config)
    step = jax.jit(jax.vmap(lambda state, lr: trainer.step(state, hyper._replace(lr=lr))))

    @jax.jit
    def copy_learners(states: Any, scores: Any) -> Any:
        parents = jnp.argsort(scores)
        return states._replace(learner=jax.tree.map(lambda x: x[parents], states.learner))

    def train_population(keys: Any, learning_rates: Any) -> Any:
        states = jax.vmap(trainer.init)(keys)
        for _ in range(trainer.interval_count):
            states, metrics = step(states, learning_rates)
            states = copy_learners(states, metrics.eval_return)
        return states

    return train_population


def make_single_scan(config: Config) -> Callable[[Any, Any], Any]:
    """Return `make_train`'s function, with the arguments of `make_population_loop`'s."""
    train, hyper = make_train(config), Hyper.of(config)
    return jax.jit(jax.vmap(lambda key, lr: train(key, hyper._replace(lr=lr))))


def time_call(function: Callable[[Any, Any], Any], config: Config) -> float:
    """Return the seconds that `function` takes to train the population."""
    keys = jax.random.split(jax.random.key(0), POPULATION_SIZE)
    start_time = time.perf_counter()
    jax.block_until_ready(function(keys, jnp.full(POPULATION_SIZE, config.lr)))
    return time.perf_counter() - start_time


def main() -> None:
    for name, config in CONFIGS.items():
        functions = make_population_loop(config), make_single_scan(config)
        _, *timings = (
            [time_call(function, config) for function in functions] for _ in range(1 + REPEAT_COUNT)
        )
        ratio = statistics.median(loop / scan for loop, scan in timings)
        scan_seconds = statistics.median(scan for _, scan in timings)
        print(f"{name:10}make_train {scan_seconds:.2f} s; the loop takes {ratio:.2f}× as long")

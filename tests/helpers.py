import importlib.util
import json
import subprocess
import sys
import time

import jax
import numpy as np
import pytest

from purejaxdqn import Config, Hyper, make_train
from purejaxdqn.algorithms.custom.components import NO_CUSTOM_COMPONENTS
from purejaxdqn.algorithms.factory import make_algorithm
from purejaxdqn.algorithms.program import make_program
from purejaxdqn.replay.uniform import Batch

needs_box2d = pytest.mark.skipif(not importlib.util.find_spec("Box2D"), reason="needs Box2D")

TRAIN = [sys.executable, "-m", "purejaxdqn.train"]
SMALL = Config(
    seeds=3,
    total_steps=2_000,
    hidden=(16, 8),
    lr=2e-3,
    buffer_size=700,
    batch_size=16,
    learning_starts=200,
    train_every=4,
    target_every=100,
    eps_decay_steps=1_500,
    log_every=500,
    eval_every=1_000,
    eval_episodes=4,
)


def assert_same(a, b):
    """Assert that two pytrees are exactly equal, with NaN equal to NaN."""
    jax.tree.map(np.testing.assert_array_equal, a, b)


def read_directory(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_strict_json(path):
    def reject_constant(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(path.read_text(), parse_constant=reject_constant)


def make_test_algorithm(config, custom=NO_CUSTOM_COMPONENTS):
    return make_algorithm(custom.record_names(config), custom)


def make_test_program(config, custom=NO_CUSTOM_COMPONENTS):
    return make_program(config, custom, checks_env=False)


def train_until(algorithm, hyper, state, stop_step, round_count=7):
    return jax.lax.while_loop(
        lambda state: state.step < stop_step,
        lambda state: algorithm.advance(round_count, hyper, state, stop_step),
        state,
    )


def read_transitions(agent, state):
    """Return the filled rows of the replay buffer, in index order."""
    row_count = min(int(state.step), agent.replay.capacity)
    return jax.device_get(agent.replay.read(state.replay, np.arange(row_count)))


@jax.jit
@jax.vmap
def train_small(index, lr):
    """Train agents of SMALL under `vmap`. Always pass three, so that it compiles once."""
    key = jax.random.fold_in(jax.random.key(SMALL.seed), index)
    return make_train(SMALL)(key, Hyper.of(SMALL)._replace(lr=lr))


def train_three_agents(indices=(0, 1, 2), lr=(SMALL.lr,) * 3):
    return jax.device_get(train_small(np.int32(indices), np.float32(lr)))


def make_batch(obs, action, reward, next_obs, terminated, discount, weight=1.0):
    size = len(action)
    discount = np.where(terminated, 0, discount)
    return Batch(obs, action, reward, discount, next_obs, np.ones(size) * weight, np.arange(size))


def kill_when(is_ready, signal_number, *flags):
    with subprocess.Popen([*TRAIN, *map(str, flags)], stderr=subprocess.PIPE, text=True) as child:
        try:
            deadline = time.monotonic() + 120
            while not is_ready():
                assert child.poll() is None, child.stderr.read()
                assert time.monotonic() < deadline
                time.sleep(0.001)
            child.send_signal(signal_number)
            return child.wait(timeout=60), child.stderr.read()
        finally:
            child.kill()


def flip_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) * 3 // 4] ^= 1
    path.write_bytes(data)

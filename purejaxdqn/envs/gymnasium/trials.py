"""Trials: a few steps with fixed actions, which test an environment before training starts."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from purejaxdqn.envs.gymnasium.errors import wrap_env_errors
from purejaxdqn.envs.gymnasium.instance import Instance

TRIAL_STEPS = 16
MAX_RECORDED_ELEMENTS = 256  # of each leaf


def iterate_trial(
    instance: Instance, seed: int, first_action: int = 1
) -> Iterator[tuple[float, bool]]:
    """Take `TRIAL_STEPS` steps, and yield each one's reward and whether it ended an episode.

    Args:
        instance: while the iterator is suspended, it holds the observation after the step.
        seed: of the first reset. Later resets use seeds derived from it.
        first_action: the position at which the cycle through the legal actions starts.

    Raises:
        EnvError: if the environment raises.
    """
    with wrap_env_errors(f"within {TRIAL_STEPS} steps of reset(seed={seed})"):
        instance.reset(seed)
        for step in range(TRIAL_STEPS):
            reward, *done_flags = instance.step(select_legal_action(instance, first_action + step))
            yield reward, any(done_flags)
            if any(done_flags):
                instance.reset(seed + step + 2)


def run_trial(
    instance: Instance,
    seed: int,
    first_action: int = 1,
    after_step: Callable[[], object] = lambda: None,
) -> np.ndarray:
    """Run a trial as `iterate_trial` does, and call `after_step` after each step.

    Returns:
        One row for each step: its reward, its done flag and its flattened observation.
    """
    rows = []
    with wrap_env_errors(f"within {TRIAL_STEPS} steps of reset(seed={seed})"):
        for reward, is_done in iterate_trial(instance, seed, first_action):
            leaves = [_reduce_leaf(leaf) for leaf in instance.get_arrays()]
            rows.append(np.concatenate([[reward, is_done], *leaves]))
            after_step()
    width = max(map(len, rows))  # a terminal observation may be a placeholder
    return np.array([np.resize(row, width) for row in rows])


def sum_trial(instance: Instance, seed: int) -> tuple[float, ...]:
    """Run a trial on `instance` from `seed`, and sum its rewards, |observations| and done flags.

    Runs store these sums as a fingerprint, so their definition must not change.
    """
    sums = np.zeros(3)
    with wrap_env_errors(f"within {TRIAL_STEPS} steps of reset(seed={seed})"):
        for reward, is_done in iterate_trial(instance, seed):
            l1_norm = sum(np.abs(np.asarray(array, float)).sum() for array in instance.get_arrays())
            sums += reward, l1_norm, is_done
    return tuple(np.nan_to_num(sums).tolist())


def iterate_episode(instance: Instance, seed: int) -> Iterator[tuple[float, bool, bool]]:
    """Play one episode with random legal actions, and yield the result of each `Instance.step`.

    `seed` determines the reset and the actions.

    Raises:
        EnvError: if the environment raises.
    """
    generator, is_done = np.random.default_rng(seed), False
    with wrap_env_errors(f"in a trial episode from reset(seed={seed})"):
        instance.reset(seed)
        while not is_done:
            action = select_legal_action(instance, int(generator.integers(2**31)))
            reward, terminated, truncated = instance.step(action)
            yield reward, terminated, truncated
            is_done = terminated or truncated


def select_legal_action(instance: Instance, index: int) -> int:
    """Return the action at `index` among the legal actions of `instance`, modulo their count."""
    if instance.mask is None:
        return index % instance.config.actions.size
    legal_actions = np.flatnonzero(instance.mask)
    return int(legal_actions[index % len(legal_actions)])


def _reduce_leaf(leaf: object) -> np.ndarray:
    """Flatten `leaf`, and sum adjacent elements so that at most `MAX_RECORDED_ELEMENTS` remain."""
    values = np.asarray(leaf, float).ravel()
    stride = math.ceil(values.size / MAX_RECORDED_ELEMENTS)
    return np.add.reduceat(values, np.arange(0, values.size, stride))

"""Check that float32, in which the agent stores observations, keeps their signal."""

import numpy as np

from purejaxdqn.envs.gymnasium.errors import wrap_env_errors
from purejaxdqn.envs.gymnasium.instance import Instance
from purejaxdqn.envs.gymnasium.trials import TRIAL_STEPS, select_legal_action
from purejaxdqn.envs.observations import Path, format_element, get_leaf

EPISODE_COUNT = 8
MIN_DISTINCT_VALUES = 16  # of float32, that an element's range must span
MIN_MAGNITUDE = 16  # a smaller value, such as a cosine near 1, may be almost constant by nature
FLOAT64_NOISE = 1e-12  # a relative range below this is rounding error


def check_float32_precision(instance: Instance) -> None:
    """Raise `AssertionError` if float32 cannot resolve the variation of an observation's element.

    That happens to a float64 or int64 value with a large offset, such as a timestamp. The check
    plays the start of `EPISODE_COUNT` episodes on `instance`.
    """
    with wrap_env_errors("in reset(seed=0)"):
        instance.reset(0)
    for path, leaf_spec in instance.config.observations.by_path.items():
        dtype = np.asarray(get_leaf(instance.obs, path)).dtype
        if leaf_spec.storage_dtype is not np.float32 or np.can_cast(dtype, np.float32):
            continue
        episodes = [_record_episode(instance, path, seed) for seed in range(EPISODE_COUNT)]
        values = np.concatenate(episodes)
        with np.errstate(all="ignore"):  # `write_leaf` reports non-finite values
            episode_spread = np.max([np.ptp(episode, axis=0) for episode in episodes], axis=0)
            spread = np.where(episode_spread > 0, episode_spread, np.ptp(values, axis=0))
            magnitude = np.abs(values).max(axis=0)
            resolution = np.spacing(magnitude.astype(np.float32))
            is_lost = (
                (values.astype(np.float32) != values).any(axis=0)
                & (magnitude > MIN_MAGNITUDE)
                & (spread > FLOAT64_NOISE * magnitude)
                & (spread < MIN_DISTINCT_VALUES * resolution)
            )
        if is_lost.any():
            index = np.unravel_index(is_lost.argmax(), is_lost.shape)
            raise AssertionError(
                f"{format_element(path, index)} is a {dtype} near {magnitude[index]:.10g} that "
                f"varies by {spread[index]:.3g}, but observations are stored as float32, whose "
                f"resolution there is {resolution[index]:.3g}; subtract the offset in the "
                "environment, such as a timestamp's start"
            )


def _record_episode(instance: Instance, path: Path, seed: int) -> np.ndarray:
    """Return the leaf at `path` before each of the first `TRIAL_STEPS` actions of an episode."""
    values = []
    with wrap_env_errors(f"within {TRIAL_STEPS} steps of reset(seed={seed})"):
        instance.reset(seed)
        for step in range(TRIAL_STEPS):
            values.append(np.array(get_leaf(instance.obs, path), float))
            _, terminated, truncated = instance.step(select_legal_action(instance, step))
            if terminated or truncated:
                break
        return np.stack(values)

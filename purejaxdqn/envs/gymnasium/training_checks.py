"""Checks that precede training and scoring. Loading a stored policy does not need them."""

import contextlib
import time

import numpy as np

from purejaxdqn.envs.actions import check_no_ignored_mask
from purejaxdqn.envs.gymnasium.errors import wrap_env_errors
from purejaxdqn.envs.gymnasium.independence import check_independence
from purejaxdqn.envs.gymnasium.instance import Instance, InstanceConfig
from purejaxdqn.envs.gymnasium.loader import InstanceFactory
from purejaxdqn.envs.gymnasium.precision import check_float32_precision
from purejaxdqn.envs.gymnasium.state import OutputLayout
from purejaxdqn.envs.gymnasium.trials import iterate_episode
from purejaxdqn.envs.validation import report_invalid_component

INFO_TIMEOUT_SECONDS = 2  # if the trial episode takes longer, training checks the first that ends


def check_for_training(factory: InstanceFactory, config: InstanceConfig) -> None:
    """Check temporary instances from `factory` and `config` for defects that would bias a score.

    Raises:
        InputError: if an action mask would be ignored, float32 would lose an observation's signal,
            an episode's last `info` lacks a number to log, or the instances are not independent.
        EnvError: if the environment raises, or its first observation is invalid.
    """
    with report_invalid_component("env"), contextlib.ExitStack() as exit_stack:

        def make_instance() -> Instance:
            instance = Instance(factory.make_instance(), config)
            exit_stack.callback(instance.close)
            return instance

        instance = make_instance()
        shapes = OutputLayout(config.observations, config.actions.size).shapes
        buffers = [np.empty((1, *shape.shape), shape.dtype) for shape in shapes]
        with wrap_env_errors("in reset(seed=0)"):
            obs, info = instance.env.reset(seed=0)
            instance.reset(0)
            instance.write_observation(buffers, 0)  # this validates the values
        if config.mask_source is None:
            check_no_ignored_mask({"obs": obs, "info": info}, config.actions)
        check_float32_precision(instance)
        if config.info_names:
            _check_last_info(instance)
        check_independence(make_instance)


def _check_last_info(instance: Instance) -> None:
    deadline = time.monotonic() + INFO_TIMEOUT_SECONDS
    if all(time.monotonic() < deadline for _ in iterate_episode(instance, 0)):
        instance.get_info_values()  # this validates them

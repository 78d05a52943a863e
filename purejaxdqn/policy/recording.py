"""`record`: play a policy in one environment, and write its transitions as a dataset."""

import contextlib
import io
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from purejaxdqn.algorithms.custom.components import CustomComponents
from purejaxdqn.algorithms.evaluation import select_policy_actions
from purejaxdqn.algorithms.factory import make_configured_env
from purejaxdqn.config.recording import RecordOptions
from purejaxdqn.config.settings import Config
from purejaxdqn.datasets.columns import (
    MASK_NAMES,
    SPACES_NAME,
    Header,
    check_memory,
    flatten_arrays,
)
from purejaxdqn.datasets.spaces import Spaces, describe_spaces
from purejaxdqn.envs.base import Env, EnvSpec, Episode, Transition
from purejaxdqn.envs.evaluation_env import check_same_spaces
from purejaxdqn.envs.values import check_transitions
from purejaxdqn.errors import InputError
from purejaxdqn.policy.loader import Policy, load_policy
from purejaxdqn.policy.scorers import batch_function, get_reset_method
from purejaxdqn.storage.files import check_new_file, write_atomically
from purejaxdqn.storage.result import Policies
from purejaxdqn.storage.run_directory import PathLike, RunDirectory

RANDOM_POLICY = "random"
CHUNK_STEPS = 1_000  # in one compiled call, which cannot be interrupted

type Steps = tuple[Transition, Any]  # with each step's return so far, and a leading axis of steps


class Recording(NamedTuple):
    """The result of `record`. It is a path too, so `dataset=` accepts it."""

    path: Path
    returns: np.ndarray  # of each episode that ended

    def __fspath__(self) -> str:
        return str(self.path)


def record(
    subject: PathLike | Policies | Callable[..., Any],
    out: PathLike,
    *,
    env: Any = None,
    env_params: Any = None,
    steps: int = 100_000,
    epsilon: float = 0.0,
    seed: int = 0,
) -> Recording:
    """Play a policy, and write its transitions to a file that `dataset=` accepts.

    Args:
        subject: "random"; a run's directory or `Result`, whose best seed plays; a `Policy`; or a
            function from an observation to an action, as for `evaluate`. If a function has a
            method `reset`, that is called at the start of each episode.
        out: the new `.npz` file.
        env: an id or an object, as for `run`. The default is the training environment of a run or
            a `Policy`. A run with a custom environment needs it again.
        env_params: overrides of the environment's parameters.
        steps: the number of transitions. The last one is marked as truncated, unless it terminates.
        epsilon: the probability that a uniformly random legal action replaces the policy's.
        seed: determines the episodes and the random actions.

    Returns:
        The file's path, and the return of each episode that ended.

    Raises:
        InputError: if an argument is invalid, `out` exists, the transitions do not fit in memory,
            or a function returns an invalid or illegal action.
        EnvError: if the environment raises, or returns a non-finite value.
    """
    options = RecordOptions(steps=steps, epsilon=epsilon, seed=seed)
    path = check_new_file(out, ".npz")
    policy = _load_subject(subject, env)
    recorded_env = _make_env(policy, env, env_params)
    spec, lifecycle = recorded_env.spec, recorded_env.lifecycle
    shapes = spec.transition_shapes._replace(info=None)
    check_memory([Header((options.steps, *x.shape), x.dtype) for x in jax.tree.leaves(shapes)])
    lifecycle.check_for_training()

    transitions = jax.tree.map(lambda x: np.empty((options.steps, *x.shape), x.dtype), shapes)
    returns, start = np.empty(options.steps, np.float32), 0
    is_compiled = policy is None or isinstance(policy, Policy)
    play = _play_compiled if is_compiled else _play_function
    with lifecycle.reraise_env_errors(), contextlib.closing(lifecycle):
        for chunk in play(policy, _Stepper(recorded_env, options)):
            count = min(len(chunk[1]), options.steps - start)
            outputs = jax.tree.leaves((transitions, returns))
            for output, values in zip(outputs, jax.tree.leaves(chunk), strict=True):
                output[start : start + count] = np.asarray(values)[:count]
            start += count
    check_transitions(spec, transitions, lambda row: f"in row {row}")
    returns = returns[transitions.done]
    write_atomically(path, _serialize_transitions(transitions, spec))
    return Recording(path, returns)


class _Stepper(NamedTuple):
    """Steps the environment as training does, with the random actions of `epsilon`."""

    env: Env
    options: RecordOptions

    def reset(self) -> Episode:
        return self.env.reset(self._derive_key(0))

    def step(self, episode: Episode, index: Array, action: Array | None) -> tuple[Episode, Steps]:
        """Take the step with this `index`. An `action` of None is always a random one."""
        env = self.env
        explore_key, action_key, step_key, reset_key = jax.random.split(
            self._derive_key(index + 1), 4
        )
        random_action = env.spec.actions.sample_index(action_key, episode.mask)
        if action is not None:
            explores = jax.random.bernoulli(explore_key, self.options.epsilon)
            action = jnp.where(explores, random_action, action)
        action = random_action if action is None else action
        stepped, transition = env.step(step_key, episode, action, index < self.options.steps)
        new_episode = env.auto_reset(episode, stepped, transition, env.precompute_reset(reset_key))
        next_episode = optax.tree.where(transition.done, new_episode, stepped)
        return next_episode, (transition._replace(info=None), stepped.total_reward)

    def _derive_key(self, count: Array | int) -> Array:
        return jax.random.fold_in(jax.random.key(np.uint32(self.options.seed)), count)


def _play_compiled(policy: Any, stepper: _Stepper) -> Iterator[Steps]:
    """Play a `Policy` without changing its own state, or random actions if `policy` is None."""
    q_function = policy and policy.model.q_function

    @jax.jit
    def play_chunk(params: Any, carry: Any, indices: Array) -> tuple[Any, Steps]:
        def take_step(carry: Any, index: Array) -> tuple[Any, Steps]:
            (episode, policy_state), action = carry, None
            if q_function:
                obs, mask, length = _add_axis((episode.obs, episode.mask, episode.length))
                (action,), _, policy_state = select_policy_actions(
                    q_function, params, obs, mask, policy_state, length
                )
            episode, outputs = stepper.step(episode, index, action)
            return (episode, policy_state), outputs

        return jax.lax.scan(take_step, carry, indices)

    carry = jax.jit(stepper.reset)(), q_function and q_function.init_policy_state(1)
    chunk_size = min(CHUNK_STEPS, stepper.options.steps)
    for start in range(0, stepper.options.steps, chunk_size):
        indices = np.arange(start, start + chunk_size, dtype=np.int32)
        carry, outputs = play_chunk(policy and policy.params, carry, indices)
        yield outputs


def _play_function(function: Any, stepper: _Stepper) -> Iterator[Steps]:
    select_actions, reset = batch_function(function, stepper.env.spec), get_reset_method(function)

    @jax.jit
    def take_step(episode: Episode, index: Array, action: Array) -> tuple[Episode, Steps]:
        episode, outputs = stepper.step(episode, index, action)
        return episode, _add_axis(outputs)

    episode = jax.jit(stepper.reset)()
    for index in range(stepper.options.steps):
        if reset and not np.asarray(episode.length):
            reset()
        inputs = jax.tree.map(lambda x: np.asarray(x)[None], (episode.obs, episode.mask))
        episode, outputs = take_step(episode, np.int32(index), select_actions(*inputs)[0])
        yield outputs


def _add_axis(tree: Any) -> Any:
    return jax.tree.map(lambda x: x[None], tree)


def _load_subject(subject: Any, env: Any) -> Any:
    """Return a `Policy` or a function, or None for random actions."""
    if isinstance(subject, str) and subject == RANDOM_POLICY:
        return None
    if isinstance(subject, Policies):
        return load_policy(subject)
    if isinstance(subject, str | os.PathLike):
        # The id of a custom environment or an import path has a colon.
        needs_env = ":" in RunDirectory(subject).read_record().config.env
        return load_policy(subject, env=env if needs_env else None)
    if not callable(subject):
        raise InputError(f'record takes "random", a run, a policy or a function, not {subject!r}')
    return subject


def _make_env(policy: Any, source: Any, env_params: Any) -> Env:
    """Return the environment `source`. With that of a `Policy`, its parameters are inherited."""
    model = policy.model if isinstance(policy, Policy) else None
    if source is None and (model is None or not model.config.has_env):
        raise InputError("this policy has no environment to be recorded in: pass `env`")
    config, merges_frames = Config(), True
    if model:
        source = source or model.custom.env or model.config.env
        config = Config(drop_obs=model.config.drop_obs, frame_stack=model.config.frame_stack)
        merges_frames = model.env.spec.merges_frames
    if isinstance(source, str):
        config, source = config.replace(env=source), None
    custom = CustomComponents(source).allow_import(config)
    config = custom.record_names(config).replace(env_params=env_params or {})
    if model and config.env == model.config.env:
        config = config.replace(env_params={**model.config.env_params, **config.env_params})
    env = make_configured_env(config, custom, merges_frames)
    if model:
        check_same_spaces(model.env.spec, env.spec)
    return env


def _serialize_transitions(transitions: Transition, spec: EnvSpec) -> bytes:
    for next_obs in jax.tree.leaves(transitions.next_obs):
        np.nan_to_num(next_obs, copy=False, posinf=0, neginf=0)  # only a terminal one can change
    transitions.truncated[-1] = not transitions.terminated[-1]
    arrays = {
        **flatten_arrays("obs", transitions.obs),
        "action": spec.actions.table[transitions.action],
        "reward": transitions.reward,
        **flatten_arrays("next_obs", transitions.next_obs),
        "terminated": transitions.terminated,
        "truncated": transitions.truncated,
        SPACES_NAME: json.dumps(describe_spaces(Spaces.from_spec(spec))),
    }
    if spec.has_masks:
        arrays |= zip(MASK_NAMES, (transitions.mask, transitions.next_mask), strict=True)
    buffer = io.BytesIO()
    np.savez_compressed(buffer, allow_pickle=False, **arrays)
    return buffer.getvalue()

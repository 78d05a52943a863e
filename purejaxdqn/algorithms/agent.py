"""The components that DQN and PQN share, and their initial state."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from purejaxdqn.algorithms.exploration import Exploration
from purejaxdqn.algorithms.losses import LossFunction
from purejaxdqn.algorithms.random_streams import derive_key, make_streams
from purejaxdqn.algorithms.state import Actor, Best, EpisodeSums, Learner, State, UpdateSums
from purejaxdqn.config.update_schedule import UpdateSchedule
from purejaxdqn.envs.base import Env
from purejaxdqn.networks.q_function import QFunction
from purejaxdqn.networks.q_network import Params
from purejaxdqn.replay.uniform import Sampler, UniformReplay

OptimizerFactory = Callable[[Array | float], optax.GradientTransformation]  # from a learning rate


@dataclasses.dataclass(frozen=True)
class Agent:
    """The components of one agent. `factory.py` selects them, so the loop tests no setting."""

    env: Env
    eval_env: Env  # `env` itself, unless the settings have `has_eval_env`
    shares_episodes: bool  # whether `eval_env.reset_for_evaluation` accepts an episode of `env`
    q_function: QFunction
    exploration: Exploration
    replay: UniformReplay
    sampler: Sampler  # of `replay`
    schedule: UpdateSchedule
    loss: LossFunction
    loss_metric_names: tuple[str, ...]  # the keys of the loss's `metrics`
    make_optimizer: OptimizerFactory
    initial_learning_rate: float
    eval_episode_count: int
    eval_epsilon: float  # the probability of a random action in an evaluation
    compile_loop: Callable[[Any], Any] = lambda loop: loop  # replaced by the Triton backend


def init_state(agent: Agent, key: Array, params: Params | None) -> State:
    """Return `agent`'s state as `Algorithm.init` does, but without a target network."""
    streams, num_envs, spec = make_streams(key), agent.schedule.num_envs, agent.env.spec
    reset_keys = jax.vmap(derive_key, (None, 0))(streams.resets, jnp.arange(num_envs))
    episodes = jax.vmap(agent.env.reset)(reset_keys)
    policy_state = agent.q_function.init_policy_state(num_envs)
    if params is None:
        first_obs = jax.tree.map(
            lambda x: x[:1], episodes.obs if policy_state.frames is None else policy_state.frames
        )
        params = agent.q_function.init(derive_key(streams.weights, 0), first_obs)
    checks_space = spec.checks_space or agent.eval_env.spec.checks_space
    episode_sum_count = len(EpisodeSums._fields) + len(spec.info_names)
    update_sum_count = len(UpdateSums._fields) + len(agent.loss_metric_names)
    return State(
        step=jnp.int32(0),
        update_count=jnp.int32(0),
        streams=streams,
        actors=Actor(
            episode=episodes,
            sums=jnp.zeros((num_envs, episode_sum_count), jnp.float32),
            out_of_space=jnp.zeros(num_envs, jnp.bool_) if checks_space else None,
            next_action=jnp.zeros(num_envs, jnp.int32) if spec.steps_ahead else None,
            policy_state=policy_state,
            previous_carry=jax.tree.map(jnp.zeros_like, policy_state.carry),
            member=jnp.zeros(num_envs, jnp.int32) if agent.q_function.member_count > 1 else None,
        ),
        replay=agent.replay.init(),
        learner=Learner(
            online=params,
            target=None,
            opt_state=agent.make_optimizer(agent.initial_learning_rate).init(params),
            sums=jnp.zeros(update_sum_count, jnp.float32),
        ),
        diverged=jnp.bool_(False),
        best=Best(params, jnp.float32(-jnp.inf), jnp.int32(0)),
        initial_return=jnp.float32(jnp.nan),
    )

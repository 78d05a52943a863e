"""The end of a logging interval: average its sums, evaluate, and detect divergence."""

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from purejaxdqn.algorithms.agent import Agent
from purejaxdqn.algorithms.evaluation import GreedyScores, evaluate_greedy
from purejaxdqn.algorithms.metrics import Metrics, list_info_metric_names
from purejaxdqn.algorithms.random_streams import derive_key
from purejaxdqn.algorithms.state import Best, EpisodeSums, State, UpdateSums
from purejaxdqn.config.hyper import Hyper


def measure_interval(
    agent: Agent, hyper: Hyper, state: State, should_evaluate: Array | None
) -> tuple[State, Metrics]:
    """End a logging interval.

    Args:
        agent: the source of the environment and the Q-function.
        hyper: the traced settings.
        state: one seed's state, whose `replay` may be None.
        should_evaluate: a boolean scalar. If false, the metrics of the evaluation are NaN.
            None is for an agent that has no environment to evaluate in.

    Returns:
        The state, with its sums reset to 0 and its `diverged`, `best` and `initial_return`
        updated, and the interval's metrics.
    """
    actors, learner = state.actors, state.learner
    episode_sums, info_sums = jnp.split(actors.sums.sum(axis=0), [len(EpisodeSums._fields)])
    episodes = EpisodeSums(*episode_sums)
    update_sums, extra_sums = jnp.split(learner.sums, [len(UpdateSums._fields)])
    updates = UpdateSums(*update_sums)
    # An overflow in Adam's moments leaves the parameters finite but frozen, so check those too.
    values, _ = ravel_pytree((learner.online, learner.opt_state, update_sums))
    diverged = state.diverged | ~jnp.isfinite(values).all()

    key = derive_key(state.streams.evaluation, state.step)
    training_episode = jax.tree.map(lambda x: x[0], actors.episode)
    nan = jnp.float32(jnp.nan)
    info_names = agent.env.spec.info_names
    no_info = (nan,) * len(info_names)
    no_scores = GreedyScores(nan, nan, nan, out_of_space=jnp.bool_(False), mean_info=no_info)

    def evaluate() -> GreedyScores:
        return evaluate_greedy(
            agent.q_function,
            agent.eval_env,
            learner.online,
            key,
            agent.eval_episode_count,
            hyper.gamma,
            epsilon=agent.eval_epsilon,
            training_episode=training_episode if agent.shares_episodes else None,
            compile_loop=agent.compile_loop,
        )

    scores = no_scores
    if should_evaluate is not None:
        scores = jax.lax.cond(should_evaluate, evaluate, lambda: no_scores)
    if actors.out_of_space is not None:
        out_of_space = actors.out_of_space | scores.out_of_space
        actors = actors._replace(out_of_space=out_of_space)
        diverged |= out_of_space.any()

    def mask_if_diverged(value: Array) -> Array:
        # The argmax of NaNs is 0, so a diverged agent still acts, but its scores mean nothing.
        return jnp.where(diverged, jnp.nan, value)

    extras = dict(zip(agent.loss_metric_names, extra_sums / updates.update_count, strict=True))
    if info_names:
        # One division for each: XLA would multiply a vector by a reciprocal, which can miss 1.
        info_means = [*(total / episodes.episode_count for total in info_sums), *scores.mean_info]
        extras.update(zip(list_info_metric_names(info_names), info_means, strict=True))
    metrics = Metrics(
        step=state.step,
        episodes=episodes.episode_count.astype(jnp.int32),
        episode_return=mask_if_diverged(episodes.episode_return / episodes.episode_count),
        episode_length=mask_if_diverged(episodes.episode_length / episodes.episode_count),
        loss=mask_if_diverged(updates.loss / updates.update_count),
        mean_q=mask_if_diverged(updates.mean_q / updates.update_count),
        epsilon=agent.exploration.compute_epsilon(hyper, state.step),
        eval_return=mask_if_diverged(scores.mean_return),
        diverged=diverged,
        predicted_value=mask_if_diverged(scores.predicted_value),
        true_value=mask_if_diverged(scores.true_value),
        extras=jax.tree.map(mask_if_diverged, extras),
    )
    state = state._replace(
        actors=actors._replace(sums=jnp.zeros_like(actors.sums)),
        learner=learner._replace(sums=jnp.zeros_like(learner.sums)),
        diverged=diverged,
    )
    return _record_score(state, metrics.eval_return), metrics


def _record_score(state: State, score: Array) -> State:
    """Update `best` and `initial_return`. A tie selects the later step. NaN is never best."""
    is_best = (score >= state.best.score) & (state.step > 0)
    return state._replace(
        best=optax.tree.where(is_best, Best(state.learner.online, score, state.step), state.best),
        initial_return=jnp.where(state.step == 0, score, state.initial_return),
    )

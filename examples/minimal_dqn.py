"""Double DQN on CartPole, as one jitted `lax.scan` that `vmap` runs for many seeds."""

from typing import Any, NamedTuple

import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import optax
from jax import Array

SEED_COUNT = 8
TOTAL_STEPS = 200_000
BUFFER_SIZE = 10_000
BATCH_SIZE = 128
LEARNING_STARTS = 10_000  # environment steps before the first update
TRAIN_EVERY = 10  # environment steps for each update
TARGET_EVERY = 500  # environment steps between copies to the target network
LEARNING_RATE = 2.5e-4
GAMMA = 0.99
EVAL_EPISODES = 20

env, env_params = gymnax.make("CartPole-v1")
network = nn.Sequential([nn.Dense(128), nn.relu, nn.Dense(128), nn.relu, nn.Dense(env.num_actions)])
optimizer = optax.adam(LEARNING_RATE)
epsilon_schedule = optax.linear_schedule(1.0, 0.05, transition_steps=100_000)


class Transition(NamedTuple):
    obs: Array
    action: Array
    reward: Array
    next_obs: Array
    terminated: Array  # the pole fell; False at the time limit, where the target bootstraps


class Learner(NamedTuple):
    params: Any
    target_params: Any
    opt_state: optax.OptState


class TrainState(NamedTuple):
    learner: Learner
    buffer: Transition  # each field has BUFFER_SIZE rows
    obs: Array
    env_state: Any
    step: Array


def compute_loss(params: Any, target_params: Any, batch: Transition) -> Array:
    """Return the mean squared error between Q(s, a) and its double Q-learning target."""
    rows = jnp.arange(len(batch.action))
    next_action = network.apply(params, batch.next_obs).argmax(axis=1)  # the online network selects
    next_q = network.apply(target_params, batch.next_obs)[rows, next_action]  # the target evaluates
    target = batch.reward + GAMMA * jnp.where(batch.terminated, 0, next_q)
    q_taken = network.apply(params, batch.obs)[rows, batch.action]
    return jnp.mean((q_taken - target) ** 2)


def update_learner(learner: Learner, batch: Transition) -> Learner:
    """Take one Adam step on the loss of `batch`."""
    grads = jax.grad(compute_loss)(learner.params, learner.target_params, batch)
    updates, opt_state = optimizer.update(grads, learner.opt_state)
    params = optax.apply_updates(learner.params, updates)
    return Learner(params, learner.target_params, opt_state)


def collect_transition(state: TrainState, key: Array) -> tuple[TrainState, None]:
    """Take one ε-greedy step, and write it over the oldest row of the replay buffer."""
    explore_key, action_key, env_key = jax.random.split(key, 3)
    action = jnp.where(
        jax.random.bernoulli(explore_key, epsilon_schedule(state.step)),
        env.action_space(env_params).sample(action_key),
        network.apply(state.learner.params, state.obs).argmax(),
    )
    # At an episode's end, `obs` is the next episode's first observation.
    obs, env_state, reward, terminated, _, info = env.step(env_key, state.env_state, action)
    transition = Transition(state.obs, action, reward, info["final_observation"], terminated)
    index = state.step % BUFFER_SIZE
    buffer = jax.tree.map(lambda rows, new: rows.at[index].set(new), state.buffer, transition)
    return TrainState(state.learner, buffer, obs, env_state, state.step + 1), None


def train_round(state: TrainState, key: Array) -> tuple[TrainState, None]:
    """Collect TRAIN_EVERY transitions, then update the online and target networks."""
    collect_key, sample_key = jax.random.split(key)
    state, _ = jax.lax.scan(collect_transition, state, jax.random.split(collect_key, TRAIN_EVERY))

    row_count = jnp.minimum(state.step, BUFFER_SIZE)
    indices = jax.random.randint(sample_key, (BATCH_SIZE,), 0, row_count)
    updated = update_learner(state.learner, jax.tree.map(lambda rows: rows[indices], state.buffer))
    learner = optax.tree.where(state.step > LEARNING_STARTS, updated, state.learner)

    target = optax.periodic_update(learner.params, learner.target_params, state.step, TARGET_EVERY)
    return state._replace(learner=learner._replace(target_params=target)), None


def play_episode(params: Any, key: Array) -> Array:
    """Return the undiscounted return of one greedy episode."""

    def take_step(carry: tuple[Any, ...], key: Array) -> tuple[tuple[Any, ...], Array]:
        obs, env_state, is_done = carry
        action = network.apply(params, obs).argmax()
        obs, env_state, reward, terminated, truncated, _ = env.step(key, env_state, action)
        return (obs, env_state, is_done | terminated | truncated), jnp.where(is_done, 0, reward)

    reset_key, steps_key = jax.random.split(key)
    step_keys = jax.random.split(steps_key, env_params.max_steps_in_episode)
    _, rewards = jax.lax.scan(take_step, (*env.reset(reset_key), False), step_keys)
    return rewards.sum()


def train_agent(key: Array) -> Array:
    """Train one agent, and return its mean return over EVAL_EPISODES greedy episodes."""
    reset_key, params_key, train_key, eval_key = jax.random.split(key, 4)
    obs, env_state = env.reset(reset_key)
    params = network.init(params_key, obs)
    example = Transition(obs, jnp.int32(0), jnp.float32(0), obs, jnp.bool_(False))
    buffer = jax.tree.map(lambda x: jnp.zeros((BUFFER_SIZE, *x.shape), x.dtype), example)
    learner = Learner(params, params, optimizer.init(params))
    state = TrainState(learner, buffer, obs, env_state, step=jnp.int32(0))

    round_keys = jax.random.split(train_key, TOTAL_STEPS // TRAIN_EVERY)
    state, _ = jax.lax.scan(train_round, state, round_keys)

    episode_keys = jax.random.split(eval_key, EVAL_EPISODES)
    return jax.vmap(play_episode, in_axes=(None, 0))(state.learner.params, episode_keys).mean()


if __name__ == "__main__":
    keys = jax.random.split(jax.random.key(0), SEED_COUNT)
    print("Greedy return of each seed:", jax.jit(jax.vmap(train_agent))(keys))

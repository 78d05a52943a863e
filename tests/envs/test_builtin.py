"""The built-in environments, and the corrections to gymnax. MinAtar's are in test_minatar.py."""

import collections
import functools
from pathlib import Path

import gymnasium
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fast_compilation import jit_unoptimized, make_key

from purejaxdqn.envs.gymnax.adapter import make_builtin_env
from purejaxdqn.envs.registry import ENVIRONMENTS, UNSUPPORTED_ENVS

HEAVY_POLE = {"masspole": 0.5, "length": 1.0}
SHORT_STEP_IDS = {
    *("CartPole-v1", "MountainCar-v0", "BernoulliBandit-misc", "GaussianBandit-misc"),
    *("DiscountingChain-bsuite", "MemoryChain-bsuite", "SimpleBandit-bsuite", "CartPoleNoVel-v1"),
}
BASE_ID_BY_VARIANT = {"CartPoleNoVel-v1": "CartPole-v1"}  # gymnax has only the latter


class Stepper:
    """A built-in environment, stepped from Python with integer seeds and NumPy results."""

    def __init__(self, env_id, **overrides):
        adapter = make_builtin_env(env_id, overrides)
        env, params = adapter.env, adapter.params

        def step(seed, state, action):
            obs, state, reward, terminated, _ = env.step_env(make_key(seed), state, action, params)
            return obs, state, reward, terminated, env.is_truncated(state, params)

        self.env = env
        self._reset = jit_unoptimized(lambda seed: env.reset_env(make_key(seed), params))
        self._step = jit_unoptimized(step)

    def reset(self, seed):
        return jax.tree.map(np.asarray, self._reset(seed))

    def step(self, seed, state, action):
        return jax.tree.map(np.asarray, self._step(seed, state, action))

    def play_episode(self, seed, policy):
        """Return an episode's observations, its rewards, and whether it terminated."""
        obs, state = self.reset(seed)
        observations, rewards, terminated, truncated = [obs], [], False, False
        while not (terminated or truncated):
            step_seed = 10_000 * (seed + 1) + len(rewards)
            obs, state, reward, terminated, truncated = self.step(step_seed, state, policy(obs))
            observations.append(obs)
            rewards.append(reward)
        return np.array(observations), np.array(rewards), terminated


get_stepper = functools.cache(Stepper)


def test_every_gymnax_environment_is_classified_and_documented():
    expected = [*gymnax.registered_envs, *BASE_ID_BY_VARIANT]
    assert sorted([*ENVIRONMENTS, *UNSUPPORTED_ENVS]) == sorted(expected)
    page = (Path(__file__).parents[2] / "docs/environments.md").read_text("utf-8")
    assert all(f"| `{env_id}` |" in page for env_id in ENVIRONMENTS)
    assert all(f"`{env_id}`" in page for env_id in UNSUPPORTED_ENVS)


@pytest.mark.parametrize("env_id", [name for name in ENVIRONMENTS if "MinAtar" not in name])
def test_step_preserves_declared_shapes_and_dtypes(env_id):
    adapter = make_builtin_env(env_id, {})
    env, params = adapter.env, adapter.params

    def get_shapes(tree):
        return jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype), tree)

    key = jax.eval_shape(make_key, 0)
    obs, state = jax.eval_shape(adapter.reset_raw, key)
    step = jax.eval_shape(lambda *inputs: adapter.step_raw(*inputs, True), key, state, np.int32(0))
    assert get_shapes((obs, state)) == get_shapes((step.obs, step.env_state))
    assert get_shapes([step.terminated, step.truncated]) == [((), bool)] * 2
    assert step.reward.shape == ()
    assert obs.shape == env.observation_space(params).shape
    assert type(params.max_steps_in_episode) is int
    assert env.action_space(params).n >= 2
    assert adapter.spec.has_short_step == (env_id in SHORT_STEP_IDS)


@pytest.mark.parametrize(
    "env_id", [name for name, reason in UNSUPPORTED_ENVS.items() if "continuous" in reason]
)
def test_environment_rejected_as_continuous_has_box_actions(env_id):
    env, params = gymnax.make(env_id)
    assert isinstance(env.action_space(params), gymnax.environments.spaces.Box)


def test_gymnax_pong_ball_leaves_through_top_wall():
    env, params = gymnax.make("Pong-misc")

    @jit_unoptimized
    def step_upward_from_top():
        _, state = env.reset_env(make_key(0), params)
        state = state.replace(ball_position=jnp.array([0.0, 20]), ball_velocity=jnp.array([-2, 1]))
        return env.step_env(make_key(0), state, jnp.int32(0), params)[1]

    state = step_upward_from_top()
    assert state.ball_position.tolist() == [-2, 21]
    assert state.ball_velocity.tolist() == [-2, 1]


@pytest.mark.parametrize(
    "env_id", [name for name, entry in ENVIRONMENTS.items() if entry.solved_at]
)
def test_threshold_and_time_limit_match_gymnasium(env_id):
    spec = gymnasium.spec(ENVIRONMENTS[BASE_ID_BY_VARIANT.get(env_id, env_id)].gymnasium_id)
    assert ENVIRONMENTS[env_id].solved_at == spec.reward_threshold
    assert make_builtin_env(env_id, {}).params.max_steps_in_episode == spec.max_episode_steps


def test_cartpole_without_velocities_observes_position_and_angle():
    key = jax.random.key(0)

    def take_step(env_id):
        env = make_builtin_env(env_id, {})
        return jax.jit(lambda: env.step(key, env.reset(key), np.int32(1))[1].next_obs)()

    np.testing.assert_array_equal(take_step("CartPoleNoVel-v1"), take_step("CartPole-v1")[::2])


def balance_pole(obs):
    return int(obs @ [0.1, 0.3, 3, 1] > 0)


def drive_off_track(obs):
    return int((obs - [0, 2, 0, 0]) @ [0, 0.1, 3, 1] > 0)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("env_id", "overrides", "policy", "terminates"),
    [
        ("CartPole-v1", {}, lambda obs: 0, True),
        ("CartPole-v1", {}, balance_pole, False),
        ("CartPole-v1", {}, drive_off_track, True),
        ("CartPole-v1", HEAVY_POLE, lambda obs: 1, True),
        ("Acrobot-v1", {}, lambda obs: 2 * int(obs[5] > 0), True),
        ("Acrobot-v1", {}, lambda obs: 1, False),
        ("MountainCar-v0", {}, lambda obs: 2 * int(obs[1] > 0), True),
        ("MountainCar-v0", {}, lambda obs: 1, False),
    ],
)
def test_episode_matches_gymnasium(env_id, overrides, policy, terminates, seed):
    env, reference = (
        get_stepper(env_id, **overrides),
        gymnasium.make(ENVIRONMENTS[env_id].gymnasium_id),
    )
    if overrides:
        vars(reference.unwrapped).update(overrides, total_mass=1.5, polemass_length=0.5)
    reference.reset()
    tolerance = 1e-4 if env_id == "Acrobot-v1" else 1e-5
    obs, state = env.reset(seed)
    terminated = truncated = False
    while not (terminated or truncated):
        # The dynamics amplify rounding errors, so both start each step from the same state.
        coordinates = [value for name, value in vars(state).items() if name != "time"]
        reference.unwrapped.state = np.array(coordinates, float)
        expected_obs, *expected_results, _ = reference.step(policy(obs))
        obs, state, reward, terminated, truncated = env.step(0, state, policy(obs))
        np.testing.assert_allclose(obs, expected_obs, atol=tolerance)
        assert [reward, terminated, truncated] == expected_results
    assert terminated == terminates


@pytest.mark.parametrize(
    "overrides", [{}, {"map_name": "8x8", "success_rate": 0.8}, {"is_slippery": False}]
)
def test_frozen_lake_transition_probabilities_match_gymnasium(overrides):
    adapter = make_builtin_env("FrozenLake-misc", overrides)
    env, params = adapter.env, adapter.params
    table = gymnasium.make("FrozenLake-v1", **overrides).unwrapped.P
    non_terminal_pairs = [
        (position, action)
        for position in table
        for action in range(4)
        if table[position][action] != [(1, position, 0, True)]
    ]
    sample_count = 400

    @jit_unoptimized
    @functools.partial(jax.vmap, in_axes=(None, 0))
    @functools.partial(jax.vmap, in_axes=(0, None))
    def sample_outcomes(seed, pair):
        state = env.reset_env(make_key(0), params)[1].replace(position=pair[0])
        obs, _, reward, terminated, _ = env.step_env(make_key(seed), state, pair[1], params)
        return jnp.stack([obs, reward, terminated])

    assert env.observation_space(params).n == len(table)
    samples = np.asarray(sample_outcomes(np.arange(sample_count), np.array(non_terminal_pairs)))
    for (position, action), outcomes in zip(non_terminal_pairs, samples, strict=True):
        distribution = collections.defaultdict(float)
        for probability, *outcome in table[position][action]:
            distribution[tuple(outcome)] += probability
        counts = np.array([(outcomes == outcome).all(axis=1).sum() for outcome in distribution])
        assert counts.sum() == sample_count
        expected = np.array(list(distribution.values()))
        standard_error = np.sqrt(abs(expected - expected**2) / sample_count)
        assert (abs(counts / sample_count - expected) <= 5 * standard_error + 1e-9).all()


@pytest.mark.parametrize(
    "env_id", ["DiscountingChain-bsuite", "BernoulliBandit-misc", "GaussianBandit-misc"]
)
def test_finite_horizon_environment_terminates_at_time_limit(env_id):
    _, rewards, terminated = get_stepper(env_id).play_episode(0, lambda obs: 1)
    assert (len(rewards), terminated) == (100, True)


def test_meta_maze_continues_after_respawn_on_goal():
    env = get_stepper("MetaMaze-misc", maze_size=5)
    _, state = env.reset(0)
    state = state.replace(goal=state.pos + np.int32([0, 1]))
    steps = [env.step(seed, state, 1) for seed in range(300)]
    assert any((next_state.pos == next_state.goal).all() for _, next_state, *_ in steps)
    assert all(reward == 10 and not terminated for _, _, reward, terminated, _ in steps)
    _, _, _, terminated, _ = env.step(0, state.replace(time=np.float32(199)), 0)
    assert terminated


def test_simple_bandit_arms_do_not_depend_on_seed():
    env = get_stepper("SimpleBandit-bsuite")

    def pull_arm(seed, arm):
        _, rewards, _ = env.play_episode(seed, lambda obs: arm)
        return rewards[0]

    first, second = ([pull_arm(seed, arm) for arm in range(11)] for seed in (0, 1))
    assert first == second
    assert sorted(first) == pytest.approx(np.linspace(0, 1, 11))


def test_four_rooms_image_shows_agent_position():
    obs, state = get_stepper("FourRooms-misc", use_visual_obs=True).reset(0)
    assert np.argwhere(obs[..., 1]).tolist() == [state.pos.tolist()] == [[4, 1]]


@pytest.mark.parametrize("env_id", ["Snake-misc", "Catch-bsuite", "DeepSea-bsuite"])
def test_binary_environment_observes_only_zero_and_one(env_id):
    env, entry, rng = get_stepper(env_id), ENVIRONMENTS[env_id], np.random.default_rng(0)
    assert entry.is_binary
    for seed in range(20):
        observations, rewards, _ = env.play_episode(
            seed, lambda obs: int(rng.integers(env.env.num_actions))
        )
        assert set(np.unique(observations)) == {0, 1}
        assert rewards.sum() >= entry.min_return - 1e-6


@pytest.mark.parametrize(
    ("env_id", "overrides", "length"),
    [
        ("DeepSea-bsuite", {"size": 12}, 12),
        ("UmbrellaChain-bsuite", {"chain_length": 150}, 150),
        ("MemoryChain-bsuite", {"memory_length": 1000}, 1001),
    ],
)
def test_time_limit_extends_to_episode_length(env_id, overrides, length):
    _, rewards, terminated = get_stepper(env_id, **overrides).play_episode(0, lambda obs: 0)
    assert (len(rewards), terminated) == (length, True)

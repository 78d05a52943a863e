"""Illegal actions are never selected, neither to act nor in a TD target."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from algorithm_helpers import jit_unoptimized, train_seed
from flax import struct
from gym_envs import QUICK, Doors
from gymnax.environments import environment, spaces
from gymnax.wrappers import LogWrapper
from helpers import make_test_algorithm
from scipy import stats

from purejaxdqn import Hyper, InputError, load_policy, run
from purejaxdqn.algorithms.custom.components import CustomComponents
from purejaxdqn.algorithms.exploration import MaskedEpsilonGreedy
from purejaxdqn.algorithms.losses import select_greedy_action
from purejaxdqn.envs.factory import make_env

MASKS = np.array([[1, 1, 0, 0], [0, 1, 1, 0], [0, 0, 0, 0]], bool)  # of each room


@struct.dataclass
class DoorsState(environment.EnvState):
    room: int


class GymnaxDoors(environment.Environment):
    """`Doors` for gymnax. An illegal action has a reward of 1e6, which shows in the return."""

    default_params = environment.EnvParams(max_steps_in_episode=9)

    def reset_env(self, key, params):
        return jnp.int32(0), DoorsState(time=0, room=0)

    def step_env(self, key, state, action, params):
        reward = jnp.where(self.action_masks(state, params)[action], action, 1e6)
        state = DoorsState(time=state.time + 1, room=state.room + 1)
        return state.room, state, reward, False, {"action_mask": self.action_masks(state, params)}

    def action_masks(self, state, params):
        return jnp.asarray(MASKS)[state.room]

    def action_space(self, params):
        return spaces.Discrete(4)

    def observation_space(self, params):
        return spaces.Discrete(3)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (GymnaxDoors(), {"double": False}),
        (LogWrapper(GymnaxDoors()), {"head": "quantile", "atoms": 3, "prioritized": True}),
        (GymnaxDoors(), {"head": "c51", "v_min": -1, "v_max": 9, "atoms": 11, "noisy": True}),
        (Doors, {"n_step": 2, "eps_end": 0.1}),
    ],
    ids=["scalar", "wrapped quantile", "noisy c51", "gymnasium"],
)
def test_state_value_is_that_of_the_best_legal_action(env, settings):
    result = run(QUICK.replace(**settings), env=env, progress=False)
    assert result.eval_return.tolist() == [3]
    assert np.nanmax(result.metrics.episode_return) <= 3
    policy, masks = load_policy(result), MASKS[:2]
    q_values = policy.q_values([0, 1], masks)
    np.testing.assert_allclose(q_values.max(axis=1), [1 + 0.5 * 2, 2], atol=0.25)
    assert np.isneginf(q_values[~masks]).all()

    session = onnxruntime.InferenceSession(policy.to_onnx())
    (exported_q,) = session.run(None, {"obs": np.float32([0, 1]), "action_mask": masks})
    np.testing.assert_allclose(exported_q, q_values, atol=1e-4)
    assert policy(1, action_mask=[0, 1, 0, 0]) == 1
    with pytest.raises(InputError, match="action_mask=mask"):
        policy(1)


@pytest.mark.parametrize("double", [False, True])
def test_target_ignores_an_illegal_action_with_a_large_q_value(double):
    class QTable(nn.Module):
        @nn.compact
        def __call__(self, obs):
            return obs @ self.param("q", lambda _: jnp.where(MASKS, 0.0, 1e4))

    config = QUICK.replace(double=double, lr=3e-2)
    algorithm = make_test_algorithm(config, CustomComponents(GymnaxDoors(), QTable()))
    params = train_seed(algorithm, config, config.total_steps).learner.online
    np.testing.assert_allclose(params["q"][MASKS], [1, 2, 1, 2], atol=0.05)


def test_exploration_is_uniform_over_legal_actions():
    exploration, hyper, sample_count = MaskedEpsilonGreedy(6), Hyper.of(QUICK), 6_000
    mask = np.array([0, 1, 0, 1, 1, 0], bool)

    def compute_q(params, obs):
        return jnp.zeros((sample_count, 6))

    @jit_unoptimized
    def select_actions(key):
        keys = jax.random.split(key, sample_count)
        samples = jax.vmap(lambda key: exploration.sample(key, None, hyper, 0))(keys)
        masks = jnp.tile(mask, (sample_count, 1))
        return exploration.select_actions(compute_q, None, None, samples, masks)

    counts = np.bincount(select_actions(jax.random.key(0)), minlength=6)
    assert not counts[~mask].any()
    assert stats.chisquare(counts[mask]).pvalue > 0.001


@pytest.mark.parametrize("num_actions", [3, 20])
def test_non_finite_q_values_select_a_legal_action(num_actions):
    q = np.tile([np.nan, -np.inf, np.inf], (num_actions, 1))
    masks = np.tile(np.arange(num_actions) == 2, (3, 1))
    assert jit_unoptimized(select_greedy_action)(q, masks).tolist() == [2, 2, 2]


def test_gymnax_env_without_a_mask_for_every_state_is_rejected():
    class MaskInInfoOnly(environment.Environment):
        default_params, action_space = GymnaxDoors.default_params, GymnaxDoors.action_space
        reset_env, observation_space = GymnaxDoors.reset_env, GymnaxDoors.observation_space

        def step_env(self, *args):
            return GymnaxDoors().step_env(*args)

    class MaskInMethodOnly(GymnaxDoors):
        def step_env(self, *args):
            return *super().step_env(*args)[:-1], {}

    assert make_env(MaskInMethodOnly(), {}).spec.has_masks
    with pytest.raises(InputError, match="a method action_masks"):
        make_env(MaskInInfoOnly(), {})
    with pytest.raises(InputError, match="hides the last state"):
        make_env(LogWrapper(MaskInMethodOnly()), {})

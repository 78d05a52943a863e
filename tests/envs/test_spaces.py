"""Observations with several leaves, and actions with several dimensions."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from gym_envs import QUICK, Panel
from gymnasium import spaces
from gymnax.environments import environment
from gymnax.environments import spaces as gymnax_spaces
from helpers import assert_same
from tiny_envs import RingState

from purejaxdqn import InputError, load_policy, resume, run
from purejaxdqn.envs.actions import ActionSpace
from purejaxdqn.envs.factory import make_env
from purejaxdqn.envs.observations import format_path, get_leaf
from purejaxdqn.envs.spaces import convert_observation_space
from purejaxdqn.replay.packing import Packing


def test_each_space_type_has_documented_encoding():
    observations = convert_observation_space(Panel().observation_space)
    obs = Panel().reset(seed=0)[0] | {"dials": ([1, 2], 5)}

    @jax.jit
    def encode_observation():
        batch = jax.tree.map(lambda x: x[None], observations.to_stored(obs))
        return jax.tree.map(lambda x: x[0], observations.to_inputs(batch))

    inputs = jax.device_get(encode_observation())
    assert [x.tolist() for x in inputs["dials"]] == [[0, 1, 0, 0, 1], [0, 1, 0]]
    assert_same([inputs["lamps"], inputs["stock/kg"]], [obs["lamps"], obs["stock/kg"]])
    np.testing.assert_allclose(inputs["camera"], obs["camera"] / 255, rtol=1e-6)
    np.testing.assert_allclose(inputs["frames"][..., 1], obs["frames"][1] / 255, rtol=1e-6)


def test_transition_survives_packing():
    env, key = make_env(Panel, {}), jax.random.key(0)
    _, transition = jax.jit(lambda: env.step(key, env.reset(key), jnp.int32(4)))()
    packing = Packing(env.spec.transition_shapes)
    packed = jax.jit(packing.pack)(transition)
    assert_same(jax.jit(packing.unpack)(packed), transition)
    # The camera, the frames, and 2 bytes for the bits of 9 lamps and 6 legal actions.
    assert packed.pixels.shape == (2, 90 + 612 + 2)


def test_mask_formats_are_equivalent():
    actions = ActionSpace.from_space(spaces.MultiDiscrete([2, 3], start=[0, 5]))
    assert actions.table.tolist() == list(map(list, itertools.product((0, 1), (5, 6, 7))))
    assert [actions.to_index(action) for action in actions.table] == list(range(6))
    joint_mask = np.array([[0, 0, 0], [1, 0, 1]])
    for mask in (
        joint_mask,
        joint_mask.ravel(),
        [0, 1, 1, 0, 1],
        [[0, 1], [1, 0, 1]],
        ([False, True], np.int8([1, 0, 1])),
    ):
        assert actions.to_boolean_mask(mask).tolist() == [False] * 3 + [True, False, True]
    binary_actions = ActionSpace.from_space(spaces.MultiDiscrete([2, 2], np.int32))
    assert binary_actions.to_boolean_mask(([1, 0], [1, 1])).tolist() == [True, True, False, False]
    assert binary_actions.to_env_action(1).dtype == np.int32
    for mask in ([1, 0, 1, 1], [[1, 0], [1, 1]], np.eye(2)):
        with pytest.raises(InputError, match="ambiguous"):
            binary_actions.to_boolean_mask(mask)
    with pytest.raises(InputError, match="is not an action"):
        actions.to_index([1, 8])


def test_nested_spaces_learn_resume_and_export(tmp_path):
    config = QUICK.replace(channels=2, normalize_obs=True, normalize_reward=True, dueling=True)
    run(config, env=Panel, out=tmp_path, keep_state=True, progress=False)
    result = resume(tmp_path, env=Panel, total_steps=1_300, progress=False)
    assert result.eval_return.tolist() == [2_100]

    policy, env = load_policy(tmp_path, env=Panel), Panel()
    obs, mask = env.reset(seed=1)[0], env.action_masks()
    assert policy(obs, action_mask=mask).tolist() == [1, 6]
    assert_same(policy.q_values(dict(reversed(obs.items()))), policy.q_values(obs))
    paths = policy.model.env.spec.observations.by_path
    inputs = {format_path(path): np.float32([get_leaf(obs, path)]) for path in paths}
    joint_mask = np.array([[True, True, False] * 2])
    session = onnxruntime.InferenceSession(policy.to_onnx())
    q_values, action = session.run(None, inputs | {"action_mask": joint_mask})
    np.testing.assert_allclose(q_values[0], policy.q_values(obs, mask), rtol=1e-4)
    assert action.tolist() == [[1, 6]]


class Match(environment.Environment):
    """Rewards 1 if action[0] is the observed colour, and 1 if action[1] is the active lamp."""

    default_params = environment.EnvParams(max_steps_in_episode=4)

    def reset_env(self, key, params):
        cell = jax.random.randint(key, (), 0, 6)
        image = jnp.zeros((3, 3, 2), bool).at[..., cell % 2].set(True)
        return {"color": cell // 2, "lamps": (image, 7)}, RingState(time=0, cell=cell)

    def step_env(self, key, state, action, params):
        obs, next_state = self.reset_env(key, params)
        reward = 1.0 * (action[0] == state.cell // 2) + (action[1] == state.cell % 2)
        return obs, next_state.replace(time=state.time + 1), reward, False, {}

    def action_space(self, params):
        return gymnax_spaces.Tuple([gymnax_spaces.Discrete(3), gymnax_spaces.Discrete(2)])

    def observation_space(self, params):
        return gymnax_spaces.Dict({"color": gymnax_spaces.Discrete(3)})


class ConcatNetwork(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.Dense(6)(jnp.hstack([obs["color"], obs["lamps"][0][:, 0, 0]]))


@pytest.mark.parametrize("network", [None, ConcatNetwork()])
def test_gymnax_supports_nested_spaces(network):
    result = run(QUICK, 2, env=Match(), network=network, progress=False)
    assert result.eval_return.tolist() == [8, 8]
    lamps = np.zeros((3, 3, 2)) + np.array([0, 1])
    assert load_policy(result)({"lamps": [lamps, 7], "color": 2}) == (2, 1)

"""Policies with `recurrent`, `frame_stack` or an ensemble, with random weights."""

import copy
import dataclasses
import functools
import json

import jax
import numpy as np
import onnxruntime
import pytest
from gym_envs import Doors, Panel, Walk
from numpy_dqn import compute_forward_pass
from scipy.special import expit

from purejaxdqn import Config, InputError, evaluate, load_policy, make_policy
from purejaxdqn.algorithms.custom.components import CustomComponents
from purejaxdqn.envs.observations import format_path, get_leaf
from purejaxdqn.policy.animation import render_episode
from purejaxdqn.policy.loader import copy_without_state
from purejaxdqn.policy.model import make_model
from purejaxdqn.storage.result import Policies

TINY = Config(env="CartPoleNoVel-v1", seeds=1, hidden=(5,), channels=2, recurrent_size=4)
MEMORY = {"recurrent": True, "frame_stack": 3}
ENSEMBLE = {"ensemble_size": 2, "prior_scale": 0.5}
NORMALIZED = {"normalize_obs": True, "normalize_reward": True}
OBS = np.random.default_rng(0).normal(size=(6, 3, 2)).astype(np.float32)  # (steps, episodes, 2)


@functools.cache
def make_policies(env=None, **settings):
    """Return a run of one seed, whose statistics are positive and whose weights are normal."""
    custom = CustomComponents(env)
    model, rng = make_model(TINY.replace(**settings), custom), np.random.default_rng(1)

    def sample_leaf(path, leaf):
        if path[0].key == "normalizer":
            return rng.uniform(0.5, 2, (1, *leaf.shape)).astype(np.float32)
        scale = leaf.shape[-2] ** -0.5 if path[-1].key == "kernel" else 0.3
        return rng.normal(0, scale, (1, *leaf.shape)).astype(np.float32)

    params = jax.tree.map_with_path(sample_leaf, model.q_function.param_shapes)
    return Policies(model.config, np.zeros(1), params, 0, custom=custom, seed_steps=np.zeros(1))


@functools.cache
def load_shared_policy(env=None, **settings):
    return load_policy(make_policies(env, **settings))


def make_test_policy(env=None, **settings):
    """Return a reset policy, which shares its compiled step with those of other tests."""
    return copy_without_state(load_shared_policy(env, **settings))


def compute_network_q(params, observations, frame_count):
    """Return one network's Q-values after the `observations` of one episode."""

    def apply_layer(name, x):
        return x @ params[name]["kernel"] + params[name]["bias"]

    frames, carry = [observations[0]] * frame_count, np.zeros(TINY.recurrent_size)
    for obs in observations:
        frames = [*frames[1:], obs]
        x = np.maximum(apply_layer("hidden_0", np.concatenate(frames)), 0)
        if "gru_input" in params:
            inputs = apply_layer("gru_input", x).reshape(3, -1)
            carries = apply_layer("gru_carry", carry).reshape(3, -1)
            reset, update = expit(inputs[:2] + carries[:2])
            x = carry = update * carry + (1 - update) * np.tanh(inputs[2] + reset * carries[2])
    return compute_forward_pass([(params["head"]["kernel"], params["head"]["bias"])], x)[1]


def compute_expected_q(policy, observations):
    config, params = policy.config, jax.device_get(policy.params)
    if config.ensemble_size == 1:
        return compute_network_q(params, observations, config.frame_stack)
    members = [jax.tree.map(lambda x, i=i: x[i], params) for i in range(config.ensemble_size)]
    member_q = [
        compute_network_q(member, observations, config.frame_stack)
        + config.prior_scale * compute_network_q(member["prior"], observations, config.frame_stack)
        for member in members
    ]
    return np.mean(member_q, axis=0)


def assert_q_after(policy, actual, observations):
    np.testing.assert_allclose(actual, compute_expected_q(policy, observations), atol=1e-5)


@pytest.mark.parametrize(
    "settings", [{"recurrent": True}, {"frame_stack": 3}, ENSEMBLE, MEMORY | ENSEMBLE], ids=str
)
def test_q_values_match_plain_loop_across_reset(settings):
    policy = make_test_policy(**settings)
    for episode in OBS[:, 0], OBS[:, 1]:
        policy.reset()
        for step, obs in enumerate(episode):
            assert_q_after(policy, policy.q_values(obs), episode[: step + 1])


def test_reset_with_done_restarts_only_those_rows():
    policy, starts = make_test_policy(**MEMORY), np.zeros(3, int)
    for step, batch in enumerate(OBS):
        done = np.array([step == 2, False, step in (3, 4)])
        policy.reset(done)
        policy.reset(np.zeros(3, bool))  # must not cancel the previous call
        starts[done] = step
        for row, q in enumerate(policy.q_values(batch)):
            assert_q_after(policy, q, OBS[starts[row] : step + 1, row])


@pytest.mark.parametrize("calls", ["p", "q", "pq", "qp"])
def test_action_and_q_values_of_one_observation_share_a_step(calls):
    policy, episode = make_test_policy(**MEMORY), OBS[[0, 1, 1, 1, 2], 0]
    obs = np.empty(2, np.float32)  # modified in place, as some environments do
    for step in range(len(episode) - 1):
        obs[:] = episode[step]
        expected = compute_expected_q(policy, episode[: step + 1])
        for call in calls:
            if call == "p":
                assert policy(obs) == expected.argmax()
            else:
                q_values = policy.q_values(obs)
                assert_q_after(policy, q_values, episode[: step + 1])
                q_values[expected.argmax()] = -np.inf  # the caller owns the result
    obs[:] = episode[-1]
    assert_q_after(policy, policy.q_values(obs), episode)


def test_rejected_call_and_copy_leave_state_unchanged():
    policy = make_test_policy(**MEMORY)
    policy(OBS[0, 0])
    for call, message in (
        (lambda: policy(OBS[1]), r"1 episode\(s\), but `obs` has 3.*policy.reset"),
        (lambda: policy(OBS[1, 0], [False, False]), "no legal action"),
        (lambda: policy.reset([True, True]), "1 episodes, but it has 2"),
        (lambda: policy.reset([0]), "one boolean for each row"),
    ):
        with pytest.raises(InputError, match=message):
            call()
    copy.copy(policy)(OBS[2, 0])
    assert_q_after(policy, policy.q_values(OBS[1, 0]), OBS[:2, 0])
    policy.reset()
    assert policy(OBS[0]).shape == (3,)


def test_stateless_policy_has_reset_and_any_batch_size():
    policy = make_test_policy(**ENSEMBLE)
    policy(OBS[0, 0])
    policy.reset(True)
    assert not policy.is_stateful
    assert_q_after(policy, policy.q_values(OBS[0])[2], OBS[:1, 2])


def sample_observation(space, rng, batch_size):
    def sample_leaf(leaf):
        shape = batch_size, *leaf.shape
        if leaf.counts is not None:
            return leaf.start + rng.integers(leaf.counts, size=shape)
        if leaf.storage_dtype in (np.bool_, np.uint8):
            return rng.integers(2 if leaf.storage_dtype == np.bool_ else 256, size=shape)
        return rng.normal(size=shape)

    return jax.tree.map(lambda leaf: sample_leaf(leaf).astype(np.float32), space.leaf_specs)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (
            None,
            {
                "recurrent": True,
                "hidden": (5, 6, 3),
                "head": "quantile",
                "noisy": True,
                "layer_norm": True,
            },
        ),
        (None, MEMORY | ENSEMBLE | {"head": "iqn", "dueling": True, "hidden": (5, 3)}),
        (None, ENSEMBLE | {"head": "c51", "v_min": -1, "v_max": 3, "dueling": True}),
        (None, {"recurrent": True, "ensemble_size": 2, "prior_scale": 0, "hidden": ()}),
        (Doors, {"frame_stack": 2, "head": "iqn"}),
        (Panel, MEMORY | ENSEMBLE | NORMALIZED),
    ],
    ids=lambda value: str(getattr(value, "__name__", value)),
)
def test_onnx_matches_policy_over_a_sequence(env, settings):
    policy, rng = make_test_policy(env, **settings), np.random.default_rng(0)
    session, spec = onnxruntime.InferenceSession(policy.to_onnx()), policy.model.env.spec
    input_shapes = {node.name: node.shape for node in session.get_inputs()}
    assert ("state" in input_shapes) == policy.is_stateful
    state = np.zeros((2, input_shapes["state"][1] if policy.is_stateful else 0), np.float32)
    for step in range(6):
        done = np.array([step == 4, False])
        policy.reset(done)
        state[done] = 0
        obs, mask = sample_observation(spec.observations, rng, 2), None
        inputs = {format_path(path): get_leaf(obs, path) for path in spec.observations.by_path}
        inputs["state"] = state
        if spec.has_masks:
            mask = inputs["action_mask"] = np.arange(spec.num_actions) != [[step], [0]]
        outputs = session.run(None, {name: inputs[name] for name in input_shapes})
        state = outputs[-1] if policy.is_stateful else state
        np.testing.assert_allclose(outputs[0], policy.q_values(obs, mask), rtol=1e-4, atol=1e-4)


def test_onnx_metadata_describes_state_and_frames():
    session = onnxruntime.InferenceSession(make_test_policy(**MEMORY).to_onnx())
    metadata = session.get_modelmeta().custom_metadata_map
    state, frame_stack = json.loads(metadata["state"]), json.loads(metadata["frame_stack"])
    assert state["input"] == session.get_inputs()[-1].name == "state"
    assert state["output"] == session.get_outputs()[-1].name == "next_state"
    assert (frame_stack["frames"], frame_stack["stacked_by"]) == (3, "model")


class PlainLoopPolicy:
    """The NumPy reference as a user's stateful object, which records its episodes."""

    def __init__(self, policy):
        self.policy, self.episodes = policy, []

    def reset(self):
        self.episodes.append([])

    def __call__(self, obs):
        self.episodes[-1].append(obs.copy())
        return self.policy.actions[compute_expected_q(self.policy, self.episodes[-1]).argmax()]


class NoisyWalk(Walk):
    """Its observations vary enough for a random network's action to depend on the earlier ones."""

    def step(self, action):
        _, *results = super().step(action)
        return self.np_random.normal(0, 10, 3), *results


@pytest.mark.parametrize("env", [None, NoisyWalk])
def test_evaluate_matches_plain_loop_and_keeps_policy_state(env):
    policy, options = make_test_policy(env, **MEMORY), {"episodes": 6, "seeds": 1}
    reference = PlainLoopPolicy(policy)
    expected = evaluate(reference, env or TINY.env, **options).eval_return
    assert len(reference.episodes) == 6
    assert all(reference.episodes)

    first_obs, second_obs = reference.episodes[0][:2]
    policy(first_obs)
    for evaluation in (
        evaluate(make_policies(env, **MEMORY), episodes=6),
        evaluate(policy, **options),
    ):
        assert evaluation.eval_return == pytest.approx(expected)
    assert_q_after(policy, policy.q_values(second_obs), [first_obs, second_obs])


def test_evaluate_resets_policy_on_env_with_masks_that_training_lacked():
    class MaskedWalk(NoisyWalk):
        def action_masks(self):
            return np.ones(3, bool)

    policy, options = make_test_policy(NoisyWalk, **MEMORY), {"episodes": 6, "seeds": 1}
    expected = evaluate(PlainLoopPolicy(policy), MaskedWalk, **options).eval_return
    assert evaluate(policy, MaskedWalk, **options).eval_return == pytest.approx(expected)


def test_evaluate_rejects_function_that_hides_stateful_policy():
    policy = make_test_policy(NoisyWalk, **MEMORY)

    def select_action(obs):
        return policy(obs)

    with pytest.raises(InputError, match=r"function.reset = policy.reset"):
        evaluate(select_action, NoisyWalk, episodes=6, seeds=1)
    select_action.reset = policy.reset
    actual, expected = (
        evaluate(function, NoisyWalk, episodes=6, seeds=1).eval_return
        for function in (select_action, PlainLoopPolicy(policy))
    )
    assert actual == expected


def test_render_episode_starts_from_reset_state():
    policy = make_test_policy(**MEMORY)
    expected = render_episode(policy)
    assert expected.total_reward == evaluate(policy, episodes=1).eval_return[0]
    policy(OBS[0])
    assert render_episode(policy) == expected


def test_policy_without_env_is_scored_on_env_and_not_rendered():
    arrays = {"obs": OBS[:, 0], "next_obs": OBS[:, 1], "action": np.arange(6) % 2}
    arrays |= {"reward": np.ones(6), "terminated": np.ones(6, bool), "truncated": np.zeros(6, bool)}
    source = make_policies(**MEMORY)
    config = Config.from_preset("offline", seeds=1, hidden=(5,), recurrent_size=4, **MEMORY)
    config = config.replace(
        dueling=False, normalize_obs=False, normalize_reward=False, layer_norm=False
    )
    policy = make_policy(config, make_test_policy(**MEMORY).params, dataset=arrays)
    offline_run = dataclasses.replace(source, config=policy.config)
    expected = evaluate(source, episodes=6).eval_return
    assert evaluate(offline_run, TINY.env, episodes=6).eval_return == expected
    with pytest.raises(InputError, match="no environment to render"):
        render_episode(policy)

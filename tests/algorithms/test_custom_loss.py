"""A custom loss, its masks and noise, and the extra metrics that it logs."""

import functools
import pickle
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from algorithm_helpers import assert_trees_close, make_agent, train_seed
from gym_envs import QUICK, Doors
from helpers import SMALL, assert_same, make_test_algorithm
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from purejaxdqn import InputError, compare, load_policy, load_run, make_train, resume, run
from purejaxdqn.algorithms.custom.components import CustomComponents
from purejaxdqn.algorithms.fingerprints import compute_fingerprints
from purejaxdqn.algorithms.losses import Networks
from purejaxdqn.replay.uniform import Batch


def compute_td_loss(online, target, batch, scale=1.0):
    q = online(batch.obs)
    td_target = batch.reward + batch.discount * target(batch.next_obs).max(axis=1)
    td_error = q[jnp.arange(len(q)), batch.action] - td_target
    return scale * td_error**2, {"seven": 7, "missing": jnp.nan, "target": td_target.mean()}


def train_params(config, **components):
    """Return the online parameters after 260 steps, which include at least 15 updates."""
    algorithm = make_test_algorithm(config, CustomComponents(**components))
    state = train_seed(algorithm, config, 260)
    assert state.update_count >= 15
    return state.learner.online


def test_custom_td_loss_trains_like_the_built_in_loss():
    actual = train_params(SMALL, loss=compute_td_loss)
    assert_trees_close(actual, train_params(SMALL.replace(double=False)), atol=1e-5)


def test_documented_munchausen_loss_trains_like_the_built_in_loss():
    root = Path(__file__).parents[2]
    pages = "".join(page.read_text("utf-8") for page in sorted(root.glob("docs/*.md")))
    examples = re.findall(r"```python\n(.*?)```", pages, re.DOTALL)
    (code,) = (code for code in examples if "def munchausen(online, target, batch" in code)
    assert len(code.splitlines()) < 20
    namespace = {}
    exec(code, namespace)
    actual = train_params(SMALL, loss=namespace["munchausen"])
    assert_trees_close(actual, train_params(SMALL.replace(munchausen=True)), atol=1e-4)


def test_extra_metrics_reach_every_output_and_resume_checks_the_loss(tmp_path):
    rows = []
    options = {"out": tmp_path, "tensorboard": True, "keep_state": True, "progress": False}
    result = run(SMALL, loss=compute_td_loss, prioritized=True, callback=rows.append, **options)
    assert np.allclose(result.metrics.seven, 7)
    assert np.allclose(rows[0].seven, 7)
    assert not result.diverged.any()  # a NaN in an extra metric only means "not measured"
    assert list(pd.read_csv(tmp_path / "metrics.csv"))[-3:] == ["missing", "seven", "target"]
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert events.Scalars("mean/seven")[0].value == pytest.approx(7)
    assert_same(load_run(tmp_path).metrics, pickle.loads(pickle.dumps(result.metrics)))
    assert compare(tmp_path).plot("logged-target").axes[0].get_ylabel() == "target"
    assert result.config.loss == load_policy(tmp_path).config.loss == "own:compute_td_loss"

    with pytest.raises(InputError, match="pass it again as loss="):
        resume(tmp_path, total_steps=2_500)
    with pytest.raises(InputError, match="loss= contradicts the run"):
        resume(tmp_path, total_steps=2_500, loss=functools.partial(compute_td_loss, scale=2))
    extended = resume(tmp_path, total_steps=2_500, loss=compute_td_loss, progress=False)
    np.testing.assert_allclose(extended.metrics.seven, np.full((3, 5), 7), rtol=1e-6)


def test_loss_sees_masks_and_is_recompiled_after_its_closure_changes():
    scale = 1.0

    def compute_loss(online, target, batch):
        def compute_losses():
            return compute_td_loss(online, target, batch, scale)[0]

        # The networks must be callable inside a traced branch too.
        return jax.lax.cond(True, compute_losses, lambda: batch.reward), {}

    result = run(QUICK, env=Doors, loss=compute_loss, progress=False)
    q_values = load_policy(result).q_values([0, 1], [[1, 1, 0, 0], [0, 1, 1, 0]])
    np.testing.assert_allclose(q_values.max(axis=1), 2, atol=0.1)
    scale = 0.0
    assert not run(QUICK, env=Doors, loss=compute_loss, progress=False).metrics.loss.any()


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (3, "must be a function"),
        (lambda online, batch: 0, "TypeError"),
        (
            lambda *args: (compute_td_loss(*args)[0].mean(), {}),
            r"one loss for each transition, of shape \(16,\)",
        ),
        (lambda *args: (compute_td_loss(*args)[0][:, None] * jnp.ones(16), {}), "one loss for"),
        (lambda online, target, batch: (batch.reward, {"q": batch.reward}), "q must be a scalar"),
        (lambda online, target, batch: (batch.reward, {"=1+1": 0}), "cannot be '=1"),
    ],
)
def test_invalid_loss_is_rejected_with_the_cause(loss, message):
    with pytest.raises(InputError, match=message):
        make_train(SMALL, loss=loss)


@pytest.mark.parametrize("name", ["loss", "seed", "extras", "as_dict", "from_dict"])
def test_reserved_metric_name_is_rejected(name):
    with pytest.raises(InputError, match=f"the metric name {name} is reserved"):
        make_train(SMALL, loss=lambda online, target, batch: (batch.reward, {name: 0}))


@pytest.mark.parametrize(
    "call_network",
    [
        lambda online, target, batch: target(batch.next_obs + 0),
        lambda online, target, batch: online(jnp.copy(batch.obs)),
        lambda online, target, batch: target(batch.next_obs[::-1]),
        lambda online, target, batch: jax.jit(target)(batch.next_obs),
    ],
    ids=["augmented", "copied", "permuted", "jitted"],
)
def test_observation_with_unknown_mask_is_rejected(call_network):
    with pytest.raises(InputError, match=r"action mask is unknown; pass mask=batch\.mask"):
        make_train(QUICK, env=Doors, loss=lambda *args: call_network(*args).max(axis=1))


@pytest.mark.parametrize(
    "corrupt_mask",
    [lambda mask: mask[0], lambda mask: mask.T, lambda mask: 1.0 * mask],
    ids=["one row", "transposed", "float"],
)
def test_malformed_mask_is_rejected(corrupt_mask):
    def compute_loss(online, target, batch):
        return online(batch.obs, mask=corrupt_mask(batch.mask)).max(axis=1)

    with pytest.raises(InputError, match=r"mask= must be bool\[16, 4\]"):
        make_train(QUICK, env=Doors, loss=compute_loss)


def call_after_modifying_obs(online, batch):
    batch.obs["x"] = 2 * batch.obs["x"]
    return online(batch.obs, mask=batch.mask)


@pytest.mark.parametrize(
    ("compute_q", "expected"),
    [
        (lambda online, batch: online(dict(batch.obs)), 1),
        (lambda online, batch: online(dict(batch.next_obs)), 30),
        (lambda online, batch: online({"x": 2 * batch.next_obs["x"]}, mask=batch.next_mask), 60),
        (lambda online, batch: online(batch.obs, mask=None), 4),
        (call_after_modifying_obs, 2),
    ],
    ids=["obs dict", "next_obs dict", "augmented", "unmasked", "modified in place"],
)
def test_maximum_is_over_legal_actions(compute_q, expected):
    def compute_loss(online, target, batch):
        if not isinstance(batch.obs, dict):  # the shape check, on the environment's observation
            return batch.reward
        return compute_q(online, batch).max(axis=1)

    def predict(obs):
        return np.arange(1.0, 5)[:, None] * obs["x"]

    agent, ones = make_agent(QUICK, env=Doors, loss=compute_loss), np.ones(1)
    batch = Batch(
        obs={"x": ones},
        action=np.zeros(1, int),
        reward=ones,
        discount=ones,
        next_obs={"x": 10 * ones},
        weight=ones,
        row_index=0,
        mask=np.array([[1, 0, 0, 0]], bool),
        next_mask=np.array([[0, 1, 1, 0]], bool),
    )
    loss = agent.loss(Networks(predict, predict, predict), batch, agent.q_function.head)
    assert loss.losses.tolist() == [expected]


@pytest.mark.parametrize(
    ("compute_q", "expected_network"),
    [
        (lambda online, target, batch: online(batch.obs), "online"),
        (lambda online, target, batch: online(batch.next_obs), "selector"),
        (lambda online, target, batch: online(batch.obs, noise="next_obs"), "selector"),
        (lambda online, target, batch: online(batch.next_obs, noise="obs"), "online"),
        (lambda online, target, batch: target(batch.obs), "target"),
        (lambda online, target, batch: target(batch.next_obs + 0), "target"),
    ],
)
def test_noisy_call_selects_the_documented_noise_sample(compute_q, expected_network):
    def make_network(index):
        return lambda obs: np.full((2, 1), float(index))

    agent = make_agent(SMALL.replace(noisy=True), loss=lambda *args: compute_q(*args)[:, 0])
    networks, ones = Networks._make(map(make_network, range(3))), np.ones(1)
    batch = Batch(np.zeros((1, 4)), np.zeros(1, int), ones, ones, np.zeros((1, 4)), ones, 0)
    loss = agent.loss(networks, batch, agent.q_function.head)
    assert loss.losses.tolist() == [Networks._fields.index(expected_network)]


def test_explicit_mask_and_noise_match_the_built_in_loss():
    def compute_loss(online, target, batch):
        obs, next_obs = batch.obs + 0, batch.next_obs + 0
        rows = jnp.arange(len(batch.action))
        q_taken = online(obs, mask=batch.mask, noise="obs")[rows, batch.action]
        next_action = online(next_obs, mask=batch.next_mask, noise="next_obs").argmax(axis=1)
        next_q = target(next_obs, mask=batch.next_mask)[rows, next_action]
        return (q_taken - batch.reward - batch.discount * next_q) ** 2

    config = QUICK.replace(noisy=True, double=True)
    actual = train_params(config, env=Doors, loss=compute_loss)
    assert_trees_close(actual, train_params(config, env=Doors), atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, 'noise sample is unknown; pass noise="obs"'), ({"noise": "next"}, "not 'next'")],
)
def test_observation_with_unknown_noise_is_rejected(options, message):
    def compute_loss(online, target, batch):
        return online(batch.obs + 0, **options).max(axis=1)

    with pytest.raises(InputError, match=message):
        make_train(SMALL.replace(noisy=True), loss=compute_loss)


def test_loss_with_explicit_arguments_has_a_fingerprint():
    def compute_loss(online, target, batch):
        return online(batch.obs[::-1], mask=batch.mask[::-1], noise="obs").max(axis=1)

    agent = make_agent(QUICK.replace(noisy=True), env=Doors, loss=compute_loss)
    fingerprints = compute_fingerprints(agent, CustomComponents(loss=compute_loss), QUICK.lr)
    assert any(fingerprints["loss"])


def test_settings_that_a_custom_loss_replaces_are_rejected():
    with pytest.raises(InputError, match=r"`huber` would change nothing with .* loss"):
        run(SMALL, loss=compute_td_loss, huber=True)
    with pytest.raises(InputError, match="does not combine with `head` quantile"):
        run(SMALL, loss=compute_td_loss, head="quantile")

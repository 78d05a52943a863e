"""Each variant of DQN learns alone, and combinations of them train, resume and export."""

import dataclasses
import itertools

import gymnasium
import jax
import numpy as np
import onnxruntime
import pytest
from algorithm_helpers import jit_unoptimized, train_from_key
from gym_envs import QUICK, Doors
from helpers import assert_same, make_test_algorithm, read_transitions, train_until
from tiny_envs import make_ring

from purejaxdqn import Config, Hyper, InputError, evaluate, load_policy, resume, run
from purejaxdqn.algorithms.custom.components import CustomComponents

COMPATIBLE_VARIANTS = {
    "n-step": {"n_step": 3},
    "dueling": {"dueling": True},
    "prioritized": {"prioritized": True},
    "noisy": {"noisy": True},
    "clipping": {"max_grad_norm": 0.5},
    "decay": {"lr_decay_steps": 4_000, "lr_end": 1e-5},
    "soft target": {"tau": 0.3, "target_every": 7},
    "layer norm": {"layer_norm": True},
    "several updates": {"updates_per_round": 3, "train_every": 3},
    "bfloat16": {"precision": "bfloat16", "hidden": (16, 16)},
}
EXCLUSIVE_VARIANTS = {
    "huber": {"huber": True},
    "c51": {"head": "c51", "atoms": 17},
    "quantile": {"head": "quantile", "atoms": 5},
}
VARIANTS = COMPATIBLE_VARIANTS | EXCLUSIVE_VARIANTS


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_learns_the_exact_q_values(variant):
    config = Config(
        hidden=(16,),
        learning_starts=50,
        train_every=1,
        target_every=50,
        batch_size=32,
        buffer_size=1_000,
        lr=2e-3,
        gamma=0.5,
        eps_end=1,
        eps_decay_steps=2_000,
        v_min=0,
        v_max=4,
    ).replace(**VARIANTS[variant])
    if variant == "n-step":  # its returns are not corrected for random actions
        config = config.replace(eps_end=0.04)
    if variant == "noisy":  # the early, nearly random steps must stay in the replay buffer
        config = config.replace(buffer_size=4_000, learning_starts=2_000)
    algorithm = make_test_algorithm(config, CustomComponents(make_ring(4, 3, 3)))

    @jit_unoptimized
    def learn_q_values(key):
        params = train_from_key(algorithm, config, key, 4_000).learner.online
        return algorithm.agent.q_function.compute_q(params, np.eye(4)[:3])

    # The best action's reward is 2. The third step terminates, so its values are 3.5, 3 and 2.
    for seed in range(4):
        q = learn_q_values(jax.random.key(seed))
        np.testing.assert_allclose(q, [[2.5, 3.5], [2, 3], [1, 2]], atol=0.12)


@pytest.mark.parametrize(
    ("exclusive_variant", "env"),
    [("huber", "Breakout-MinAtar"), ("c51", "FrozenLake-misc"), ("quantile", "Acrobot-v1")],
)
def test_combined_variants_train_resume_and_export(exclusive_variant, env, tmp_path):
    config = Config(
        env=env,
        seeds=2,
        num_envs=2,
        total_steps=400,
        channels=2,
        buffer_size=150,
        batch_size=8,
        learning_starts=40,
        log_every=200,
        eval_episodes=2,
    )
    for variant in (*COMPATIBLE_VARIANTS, exclusive_variant):
        config = config.replace(**VARIANTS[variant])
    result = run(config, progress=False)
    assert result.updates == 3 * (400 // 3 - 40 // 3)
    assert np.isfinite([result.metrics.loss[:, -1], result.metrics.true_value[:, -1]]).all()
    assert result.metrics.loss[0, -1] != result.metrics.loss[1, -1]

    run(config, total_steps=122, out=tmp_path, keep_state=True, progress=False)
    early_params = load_policy(tmp_path, seed=1).params
    assert_same(resume(tmp_path, total_steps=400, progress=False).params, result.params)
    policy = load_policy(tmp_path, seed=1)
    assert not any(jax.tree.leaves(jax.tree.map(np.array_equal, early_params, policy.params)))

    obs = np.random.default_rng(0).integers(2, size=(9, *policy.obs_shape)).astype(np.float32)
    (exported_q,) = onnxruntime.InferenceSession(policy.to_onnx()).run(None, {"obs": obs})
    np.testing.assert_allclose(exported_q, policy.q_values(obs), atol=1e-4)

    # A seed's compiled evaluation must match its policy, stepped from Python on the same episodes.
    # Barely trained seeds act alike; on Breakout, random weights make seed 0 distinguishable.
    if env == "Breakout-MinAtar":
        rng = np.random.default_rng(0)
        params = jax.tree.map(
            lambda x: np.float32([rng.normal(size=x.shape)[0], x[1]]), result.params
        )
        result = dataclasses.replace(result, params=params)
    for in_gymnasium in (False, True):
        actual = evaluate(result, episodes=8, gymnasium=in_gymnasium).eval_return
        expected = evaluate(policy, episodes=8, gymnasium=in_gymnasium).eval_return
        assert actual[1] == pytest.approx(expected[1])


MUNCHAUSEN_IQN = QUICK.replace(
    munchausen=True, head="iqn", atoms=4, prioritized=True, n_step=2, hidden=(16, 8), num_envs=2
)
PQN = QUICK.replace(pqn=True, num_envs=3, rollout_steps=5, minibatches=3, normalize_reward=True)


@pytest.mark.parametrize("config", [MUNCHAUSEN_IQN, PQN], ids=["munchausen iqn", "pqn"])
def test_combination_learns_resumes_and_exports_on_gymnasium(config, tmp_path, monkeypatch):
    monkeypatch.setattr("purejaxdqn.runtime.scheduler.SLICE_SECONDS", 0)
    config = config.replace(layer_norm=True, noisy=True, dueling=True)

    def interrupt(metrics):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(config, env=Doors, out=tmp_path, callback=interrupt, progress=False)
    resumed = resume(tmp_path, env=Doors, progress=False)
    assert_same(resumed.params, run(config, env=Doors, log_every=600, progress=False).params)
    assert resumed.eval_return.tolist() == [3]

    policy, masks = load_policy(resumed), np.array([[1, 1, 0, 0], [0, 1, 1, 0]], bool)
    session = onnxruntime.InferenceSession(policy.to_onnx())
    (exported_q,) = session.run(None, {"obs": np.float32([0, 1]), "action_mask": masks})
    np.testing.assert_allclose(exported_q, policy.q_values([0, 1], masks), atol=1e-4)
    np.testing.assert_allclose(exported_q.max(axis=1), [2, 2], atol=0.3)


@pytest.mark.parametrize(
    "settings",
    [
        {"munchausen": True, "head": "c51"},
        {"pqn": True, "munchausen": True},
        {"pqn": True, "head": "iqn"},
        {"pqn": True, "n_step": 3},
        {"pqn": True, "prioritized": True},
    ],
)
def test_incompatible_variants_are_rejected(settings):
    with pytest.raises(InputError, match="does not combine with"):
        Config(**settings)


def test_noisy_agent_explores_by_its_noise_and_ignores_epsilon():
    config = Config(hidden=(), noisy=True, num_envs=2, eps_start=0, eps_end=0)
    algorithm = make_test_algorithm(config, CustomComponents(make_ring(1, limit=5)))

    @jit_unoptimized
    def act_with_zero_weights(bias_sigma):
        state = algorithm.init(jax.random.key(0))
        head = jax.tree.map(lambda x: 0 * x, state.learner.online["head"])
        online = {"head": head | {"bias_sigma": bias_sigma * np.ones(2, np.float32)}}
        state = state._replace(learner=state.learner._replace(online=online))
        return train_until(algorithm, Hyper.of(Config(eps_end=1)), state, 2_000)

    assert not read_transitions(algorithm.agent, act_with_zero_weights(0)).action.any()
    actions = read_transitions(algorithm.agent, act_with_zero_weights(1)).action
    # The noise is independent between environments (a lag of 1) and between steps (a lag of 2).
    change_rates = [np.mean(actions[lag:] != actions[:-lag]) for lag in (1, 2)]
    assert change_rates == pytest.approx([0.5, 0.5], abs=0.05)


def compute_frozen_lake_q_values(gamma):
    """Return FrozenLake's optimal Q-values of shape (16, 4), by value iteration."""
    outcomes, q = gymnasium.make("FrozenLake-v1").unwrapped.P, np.zeros((16, 4))
    for _, state, action in itertools.product(range(300), range(16), range(4)):
        q[state, action] = sum(
            prob * (reward if terminated else reward + gamma * q[next_state].max())
            for prob, next_state, reward, terminated in outcomes[state][action]
        )
    return q


def test_tabular_q_learning_matches_value_iteration_on_frozen_lake():
    config = Config(
        env="FrozenLake-misc",
        hidden=(),
        gamma=0.9,
        total_steps=400_000,
        buffer_size=400_000,
        batch_size=512,
        num_envs=40,
        train_every=40,
        eps_end=0.7,
        lr=5e-3,
        lr_decay_steps=400_000,
        log_every=400_000,
        eval_every=0,
    )
    result = run(config, seeds=2, progress=False)
    non_terminal_states = [0, 1, 2, 3, 4, 6, 8, 9, 10, 13, 14]
    expected = compute_frozen_lake_q_values(config.gamma)[non_terminal_states]
    for seed in range(2):
        actual = load_policy(result, seed).q_values(non_terminal_states)
        # The tolerance is for sampling error: a distant state's action has about 500 samples.
        np.testing.assert_allclose(actual, expected, atol=0.06)
        assert np.abs(actual - expected).mean() < 0.01

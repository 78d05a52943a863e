"""Frame stacks, the recurrent agent and the ensemble, against plain NumPy loops."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from algorithm_helpers import (
    assert_trees_close,
    jit_unoptimized,
    make_agent,
    select_gpu_form,
    train_seed,
)
from gymnax.environments import environment
from helpers import SMALL, assert_same, make_test_algorithm, read_transitions
from tiny_envs import Counter, Ring, RingState

from purejaxdqn import Config, Hyper
from purejaxdqn.algorithms.custom.components import CustomComponents
from purejaxdqn.algorithms.evaluation import evaluate_greedy
from purejaxdqn.algorithms.exploration import UpdateNoise
from purejaxdqn.algorithms.learning import update_learner
from purejaxdqn.errors import InputError

TIME_LIMIT, STEP_COUNT, GAMMA, PRIOR_SCALE = 5, 48, 0.9, 2.0
# The first update would follow the last step, so the parameters stay at their initial values.
UNTRAINED = Config(
    total_steps=100, learning_starts=STEP_COUNT, train_every=4, num_envs=2, buffer_size=STEP_COUNT,
    hidden=(6,), recurrent_size=4, sequence_length=6, burn_in=2, batch_size=18, gamma=GAMMA,
    eps_start=0, eps_end=0, prior_scale=PRIOR_SCALE,
)  # fmt: skip


class Noise(Ring):
    """Observations and rewards are random, and so is termination."""

    def reset_env(self, key, params):
        return 3 * jax.random.normal(key, (2,)), RingState(time=0, cell=0)

    def step_env(self, key, state, action, params):
        values = jax.random.normal(key, (4,))
        return (
            3 * values[:2],
            RingState(time=state.time + 1, cell=0),
            values[2],
            values[3] > 1.2,
            {},
        )


NOISE = Noise(1, -1), environment.EnvParams(max_steps_in_episode=TIME_LIMIT)
COUNTER = Counter(1, -1), environment.EnvParams(max_steps_in_episode=TIME_LIMIT)


def train(config, env=NOISE, stop_step=STEP_COUNT):
    algorithm = make_test_algorithm(config, CustomComponents(env=env))
    state = train_seed(algorithm, config, stop_step)
    return algorithm.agent, jax.device_get(state)._replace(replay=state.replay)


def apply_linear(layer, x):
    return x @ layer["kernel"] + layer["bias"]


def compute_network_q(params, history):
    """Return one network's Q-values after `history`, the inputs since an episode's start."""
    carry = np.zeros(UNTRAINED.recurrent_size)
    for obs in history:
        features = np.maximum(apply_linear(params["hidden_0"], np.ravel(obs)), 0)
        if "gru_input" in params:
            x = apply_linear(params["gru_input"], features).reshape(3, -1)
            h = apply_linear(params["gru_carry"], carry).reshape(3, -1)
            reset, update = 1 / (1 + np.exp(-x[:2] - h[:2]))
            features = carry = update * carry + (1 - update) * np.tanh(x[2] + reset * h[2])
    return apply_linear(params["head"], features)


def compute_member_q(params, history):
    """Return each member's Q-values, of shape (members, actions). A plain agent has one member."""
    if "prior" not in params:
        return compute_network_q(params, history)[None]
    members = [
        jax.tree.map(lambda x, i=i: x[i], params) for i in range(len(params["head"]["bias"]))
    ]
    return np.array(
        [
            compute_network_q(x, history) + PRIOR_SCALE * compute_network_q(x["prior"], history)
            for x in members
        ]
    )


def get_history(transitions, row):
    """Return the observations of the episode of `row`, up to that row."""
    previous = row - UNTRAINED.num_envs
    has_previous = previous >= 0 and not transitions.done[previous]
    return [*(get_history(transitions, previous) if has_previous else []), transitions.obs[row]]


def test_stacks_repeat_the_first_frame_and_never_join_episodes():
    agent, state = train(UNTRAINED.replace(frame_stack=3, num_envs=1), COUNTER, stop_step=6)

    transitions = read_transitions(agent, state)

    stacks = [[0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 3], [2, 3, 4]]
    assert transitions.obs[..., 0].tolist() == [*stacks, [0, 0, 0]]
    assert transitions.next_obs[..., 0].tolist() == [*stacks[1:], [3, 4, 5], [0, 0, 1]]


@pytest.mark.parametrize(
    "settings",
    [
        {"recurrent": True},
        {"ensemble_size": 3},
        {"recurrent": True, "ensemble_size": 3, "frame_stack": 2},
    ],
    ids=["recurrent", "ensemble", "all"],
)
class TestAgainstNumPy:
    @pytest.fixture
    def trained(self, settings):
        return self.train_once(UNTRAINED.replace(**settings))

    train_once = staticmethod(functools.cache(train))

    def test_one_member_acts_for_a_whole_episode(self, trained):
        agent, state = trained
        transitions = read_transitions(agent, state)
        all_members = np.ones(agent.q_function.member_count, bool)
        candidates, episode_candidates = [all_members] * 2, []

        for row in range(STEP_COUNT):
            actions = compute_member_q(state.params, get_history(transitions, row)).argmax(axis=1)
            candidates[row % 2] = candidates[row % 2] & (actions == transitions.action[row])
            assert candidates[row % 2].any()
            if transitions.done[row]:
                episode_candidates.append(candidates[row % 2])
                candidates[row % 2] = all_members

        # No member of an ensemble can have played every episode.
        assert np.all(episode_candidates, axis=0).any() == (len(all_members) == 1)

    def test_loss_equals_double_q_error_over_whole_histories(self, trained):
        agent, state = trained
        transitions, hyper = read_transitions(agent, state), Hyper.of(UNTRAINED)
        # The target has the online network's carries, so that the stored ones are exact for both.
        target = state.params | {"head": jax.tree.map(lambda x: -2 * x, state.params["head"])}

        @jit_unoptimized
        def update(learner, replay):
            inputs = agent.replay.precompute_sample(jax.random.key(1), STEP_COUNT, hyper, 0)
            batch = agent.sampler.sample(replay, inputs, hyper)
            return batch.row_index, *update_learner(agent, learner, batch, 0.1, UpdateNoise())

        rows, learner, errors = update(state.learner._replace(target=target), state.replay)

        expected = []
        for row in rows.tolist():
            history = get_history(transitions, row)
            next_history = [*history, transitions.next_obs[row]]
            next_actions = compute_member_q(state.params, next_history).argmax(axis=1)
            next_q = np.choose(next_actions, compute_member_q(target, next_history).T)
            td_target = transitions.reward[row] + GAMMA * next_q * ~transitions.terminated[row]
            expected.append(
                compute_member_q(state.params, history)[:, transitions.action[row]] - td_target
            )
        assert transitions.truncated[rows].any()
        assert transitions.terminated[rows].any()
        np.testing.assert_allclose(errors, np.abs(expected).mean(axis=1), atol=1e-5)
        np.testing.assert_allclose(learner.sums[1], np.square(expected).mean(), rtol=1e-5)
        for name, layer in learner.online.items():
            is_same = jax.tree.leaves(jax.tree.map(np.array_equal, layer, state.params[name]))
            assert is_same == [name == "prior"] * len(is_same)


def test_evaluation_plays_the_mean_of_the_members_from_an_empty_state():
    config = UNTRAINED.replace(recurrent=True, ensemble_size=3, frame_stack=2)
    agent = make_agent(config, env=COUNTER)
    q_function, env = agent.q_function, agent.env
    params = jax.device_get(
        jit_unoptimized(q_function.init)(jax.random.key(0), np.zeros((1, 2, 1), np.float32))
    )

    scores = jit_unoptimized(
        lambda params: evaluate_greedy(
            q_function, env, params, jax.random.key(0), 2, jnp.float32(0)
        )
    )(params)

    stacks = [[0, 0], [0, 1], [1, 2], [2, 3], [3, 4]]
    values = [compute_member_q(params, stacks[: end + 1]).mean(axis=0).max() for end in range(5)]
    np.testing.assert_allclose(scores.predicted_value, np.mean(values), rtol=1e-5)


@pytest.mark.parametrize("minibatches", [2, 6], ids=["whole rollouts", "parts of rollouts"])
def test_recurrent_pqn_regresses_each_member_on_its_own_lambda_returns(minibatches):
    config = UNTRAINED.replace(
        pqn=True, recurrent=True, ensemble_size=2, rollout_steps=STEP_COUNT // 2, epochs=1,
        minibatches=minibatches, td_lambda=0.5, lr=1e-20,
    )  # fmt: skip
    agent, state = train(config)
    transitions = read_transitions(agent, state)

    returns, errors = {}, []
    for row in reversed(range(STEP_COUNT)):
        history = get_history(transitions, row)
        bootstrap = compute_member_q(state.params, [*history, transitions.next_obs[row]]).max(
            axis=1
        )
        if row + 2 < STEP_COUNT and not transitions.done[row]:
            bootstrap = (bootstrap + returns[row + 2]) / 2
        returns[row] = transitions.reward[row] + GAMMA * bootstrap * ~transitions.terminated[row]
        errors.append(
            compute_member_q(state.params, history)[:, transitions.action[row]] - returns[row]
        )

    update_count, loss_sum, _ = state.learner.sums
    np.testing.assert_allclose(loss_sum / update_count, np.square(errors).mean(), rtol=1e-5)


def test_gpu_form_equals_cpu_form(monkeypatch):
    config = UNTRAINED.replace(
        recurrent=True,
        ensemble_size=2,
        frame_stack=2,
        learning_starts=10,
        train_every=3,
        prioritized=True,
    )
    expected = train(config)[1]

    select_gpu_form(monkeypatch)

    assert_trees_close(train(config)[1], expected, atol=1e-4)


def test_weight_decay_leaves_the_priors_unchanged():
    agent = make_agent(SMALL.replace(ensemble_size=2), optimizer=optax.adamw)
    params = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), agent.q_function.param_shapes)
    optimizer, zeros = agent.make_optimizer(0.1), optax.tree.zeros_like(params)

    updates, _ = jit_unoptimized(optimizer.update)(zeros, optimizer.init(params), params)

    assert_same(updates["prior"], zeros["prior"])
    assert updates["head"]["kernel"].all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ensemble_size": 2, "noisy": True}, "`noisy` does not combine with `ensemble_size`"),
        ({"frame_stack": 0}, "`frame_stack` must be at least 1"),
    ],
)
def test_config_rejects_invalid_settings(settings, message):
    with pytest.raises(InputError, match=message):
        Config(**settings)

"""The generated kernel against XLA, on whole agents and through each interface."""

import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gym_envs import Doors
from gymnax.environments import environment, spaces
from gymnax.wrappers import LogWrapper
from helpers import read_strict_json
from kernel_checks import (
    TOLERANCE,
    assert_backends_agree,
    assert_trees_close,
    jit_unoptimized,
    needs_triton,
    run_checked,
)
from tiny_envs import RingState, make_ring

from purejaxdqn import Config, Hyper, InputError, load_run, make_train, run, sweep
from purejaxdqn.algorithms import backends, evaluation
from purejaxdqn.ops.fused.call import fused_call
from purejaxdqn.ops.fused.translate import list_equations

pytestmark = needs_triton

BASE = {
    "hidden": (20, 12),
    "batch_size": 18,
    "buffer_size": 50,
    "train_every": 3,
    "learning_starts": 20,
    "target_every": 7,
    "lr": 1e-3,
    "eps_decay_steps": 100,
    "eval_episodes": 3,
    "gamma": 0.3,  # an evaluation runs past the time limit until the discount is negligible
}
SHORT_EPISODES = {"env_params": {"max_steps_in_episode": 6}}
TINY = Config(
    **BASE | {"hidden": (9,), "learning_starts": 4, "train_every": 2},
    **SHORT_EPISODES,
    seeds=2,
    total_steps=12,
    log_every=6,
    eval_every=0,
    backend="triton",
)


@pytest.fixture(scope="module", autouse=True)
def short_evaluation_loop():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(evaluation, "STEPS_BETWEEN_CHECKS", 3)  # the interpreter is slow
        yield


class MaskedGrid(environment.Environment):
    """A random walk on a table of rewards, with a dict observation and illegal actions."""

    default_params = environment.EnvParams(max_steps_in_episode=6)

    def reset_env(self, key, params):
        state = RingState(time=0, cell=jax.random.randint(key, (), 0, 12))
        return self.observe(key, state), state

    def step_env(self, key, state, action, params):
        cell = (state.cell + action + jax.random.bernoulli(key, 0.3)) % 12
        state = RingState(time=state.time + 1, cell=cell)
        return self.observe(key, state), state, jnp.linspace(-1, 2, 12)[cell], cell == 0, {}

    def observe(self, key, state):
        return {
            "position": jnp.zeros(12).at[state.cell].set(1) + 0.1 * jax.random.normal(key, (12,)),
            "is_even": state.cell % 2 == 0,
        }

    def action_masks(self, state, params):
        return (jnp.arange(11) + state.cell) % 3 != 0

    def action_space(self, params):
        return spaces.Discrete(11)


class TanhNetwork(nn.Module):
    @nn.compact
    def __call__(self, obs):
        hidden = nn.gelu(nn.LayerNorm()(nn.tanh(nn.Dense(19, precision="highest")(obs))))
        return nn.Dense(2, precision="highest")(hidden)


def compute_indexed_loss(online, target, batch):
    q, rows = online(batch.obs), jnp.arange(len(batch.action))
    next_action = jax.lax.stop_gradient(online(batch.next_obs)).argmax(axis=1)
    next_q = jnp.take_along_axis(target(batch.next_obs), next_action[:, None], 1)[:, 0]
    error = q[rows, batch.action] - batch.reward - batch.discount * next_q
    gap = jax.nn.logsumexp(q, axis=1) - q[rows, batch.action]
    return optax.huber_loss(error) + 0.1 * gap, {"gap": gap.mean()}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"preset": "tuned"},
        {"preset": "tuned", "env": "Acrobot-v1"},
        {"preset": "tuned", "env": "MountainCar-v0"},
    ],
    ids=["default", "tuned-cartpole", "tuned-acrobot", "tuned-mountain-car"],
)
def test_preset_agrees_with_xla(settings):
    assert_backends_agree(**settings, learning_starts=30, evaluates=False)


COMPONENTS = {
    "plain-q-learning": {"double": False, "hidden": (), "train_every": 1, "tau": 0.3},
    "munchausen-with-normalization": {
        "munchausen": True,
        "normalize_obs": True,
        "normalize_reward": True,
        "max_grad_norm": 0.1,
        "num_envs": 10,
        "eval_episodes": 20,
        "hidden": (130,),
    },
    "masks": {"custom": {"env": MaskedGrid()}, "n_step": 3, "num_envs": 2, "env_params": {}},
    "masks-with-munchausen": {"custom": {"env": MaskedGrid()}, "munchausen": True, "num_envs": 9},
    "custom-loss": {"custom": {"loss": compute_indexed_loss}, "optimizer": "rmsprop"},
    "custom-network-and-optimizer": {
        "custom": {"network": TanhNetwork(), "optimizer": optax.adamw}
    },
    "wrapped-env": {"custom": {"env": (LogWrapper(make_ring(5, 7)[0]), make_ring(5, 7)[1])}},
    "categorical-observation": {"env": "FrozenLake-misc"},
    "several-tiles": {"hidden": (270, 70), "batch_size": 140, "layer_norm": True, "num_envs": 3},
}


@pytest.mark.parametrize("name", COMPONENTS)
def test_component_agrees_with_xla(name):
    assert_backends_agree(preset="lesson", **BASE | SHORT_EPISODES | COMPONENTS[name])


@pytest.mark.parametrize("seed", range(6))
def test_random_configuration_agrees_with_xla(seed):
    rng = np.random.default_rng(seed)

    def sample_size(high):
        return int(rng.choice([size for size in range(3, high) if size & (size - 1)]))

    switches = ("double", "dueling", "layer_norm", "munchausen", "huber", "normalize_obs")
    settings = {name: bool(rng.integers(2)) for name in switches} | {
        "env": ("CartPole-v1", "Acrobot-v1", "MountainCar-v0")[seed % 3],
        "hidden": [sample_size(100) for _ in range(rng.integers(1, 4))],
        "batch_size": sample_size(80),
        "buffer_size": sample_size(200),
        "num_envs": sample_size(14),
        "train_every": sample_size(14),
        "n_step": sample_size(12),
        "eval_episodes": sample_size(14),
        "updates_per_round": int(rng.integers(1, 3)),
    }
    assert_backends_agree(preset="lesson", **BASE | SHORT_EPISODES | settings)


class MatchingEnv(environment.Environment):
    """An episode of one step, with a reward of 1 if the action matches the observation's sign."""

    def reset_env(self, key, params):
        cell = jax.random.bernoulli(key).astype(jnp.int32)
        return jnp.ones(1) * (2 * cell - 1), RingState(time=0, cell=cell)

    def step_env(self, key, state, action, params):
        return jnp.zeros(1), state.replace(time=1), 1.0 * (action == state.cell), True, {}

    def action_space(self, params):
        return spaces.Discrete(2)


def test_whole_run_learns():
    config = TINY.replace(env_params={}, total_steps=90, train_every=3, lr=0.03, eval_episodes=30)
    result = run(
        config.replace(log_every=30, eval_every=90),
        env=(MatchingEnv(), environment.EnvParams()),
        progress=False,
    )
    assert result.initial_return.min() < 1
    assert result.eval_return.tolist() == [1, 1]
    assert (result.metrics.loss[:, -1] < result.metrics.loss[:, 0] / 5).all()


def test_make_train_agrees_with_xla_with_and_without_vmap():
    def train_with_and_without_vmap(config):
        train, hyper = make_train(config), Hyper.of(config)
        keys = jax.random.split(jax.random.key(0))
        train_batch = jax.vmap(lambda key, lr: train(key, hyper._replace(lr=lr)))
        return train(keys[0]), train_batch(keys, jnp.array([1e-3, 1e-2]))

    actual = run_checked(lambda: train_with_and_without_vmap(TINY))
    expected = jit_unoptimized(lambda: train_with_and_without_vmap(TINY.replace(backend="xla")))()
    assert_trees_close(actual, expected, TOLERANCE)


@pytest.fixture(scope="module")
def uninterrupted_run():
    return run(TINY.replace(backend="xla", total_steps=18), progress=False)


@pytest.mark.parametrize(("first", "second"), [("triton", "xla"), ("xla", "triton")])
def test_checkpoint_resumes_under_other_backend(
    first, second, uninterrupted_run, command, tmp_path
):
    run(TINY.replace(backend=first), out=tmp_path / "run", keep_state=True, progress=False)
    status, _, stderr = command(
        "train", "--resume", "run", "--backend", second, "--total-steps", 18
    )
    assert status == 0, stderr
    result = load_run(tmp_path / "run")
    assert result.config.backend == second
    assert_trees_close(result.params, uninterrupted_run.params, TOLERANCE)


def test_sweep_resumes_under_other_backend(command, tmp_path):
    points = sweep(
        TINY.replace(seeds=1), {"lr": [1e-3, 1e-2]}, out=tmp_path / "sweep", progress=False
    )
    run_directory = points.ranking[0].result.folder
    expected = load_run(run_directory).params
    (run_directory / "summary.json").unlink()
    status, _, stderr = command("sweep", "--resume", "sweep", "--backend", "xla")
    assert status == 0, stderr
    assert read_strict_json(run_directory / "summary.json")["config"]["backend"] == "xla"
    assert_trees_close(load_run(run_directory).params, expected, TOLERANCE)


def compute_sorting_loss(online, target, batch):
    return jnp.sort(online(batch.obs))[:, 0]


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"loss": compute_sorting_loss}, "the primitive sort"),
        ({"env": Doors, "env_params": {}}, "an environment that steps in Python"),
        ({"env": "Breakout-MinAtar", "env_params": {}}, "image observations"),
        ({"pqn": True, "rollout_steps": 4}, "`pqn`"),
        ({"prioritized": True}, "`prioritized`"),
        ({"noisy": True}, "`noisy`"),
        ({"head": "quantile"}, "`head` quantile"),
        ({"precision": "bfloat16"}, "`precision` bfloat16"),
    ],
)
def test_unsupported_agent_is_rejected_before_anything_is_written(overrides, cause, tmp_path):
    with pytest.raises(InputError, match=f"`backend` triton does not support {cause}.*xla"):
        run(TINY, out=tmp_path / "run", **overrides)
    assert not (tmp_path / "run").exists()


def test_triton_is_rejected_without_gpu(command, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(backends, "get_compute_capability", lambda: None)
    status, _, stderr = command("train", "--backend", "triton")
    assert status == 2
    assert "--backend triton needs an NVIDIA GPU" in stderr


def count_kernels(config, **custom):
    jaxpr = jax.make_jaxpr(make_train(config, **custom))(jax.random.key(0))
    return sum(equation.primitive is fused_call for equation in list_equations(jaxpr))


def test_auto_selects_triton_only_where_it_was_measured(monkeypatch):
    config = TINY.replace(backend="auto")
    monkeypatch.setattr(backends, "MEASURED_COMPUTE_CAPABILITIES", (90,))
    monkeypatch.setattr(backends, "get_compute_capability", lambda: 80)
    assert count_kernels(config) == 0
    monkeypatch.setattr(backends, "get_compute_capability", lambda: 90)
    assert count_kernels(config) == 2  # training and evaluation
    assert count_kernels(config, loss=compute_sorting_loss) == 0
    assert count_kernels(config.replace(backend="xla")) == 0


def test_cpu_run_imports_no_triton():
    program = (
        "import sys; from purejaxdqn import Config, make_train, run; make_train(Config()); "
        "print([name for name in sys.modules if 'triton' in name.partition('.')[0]])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"

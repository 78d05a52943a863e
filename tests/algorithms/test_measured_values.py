"""`log_info` and `eval_env`, on environments whose returns and infos are known exactly."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gym_envs import QUICK, Walk
from gymnasium import spaces
from gymnax.environments import environment
from helpers import assert_same
from tiny_envs import Ring

from purejaxdqn import (
    Config,
    InputError,
    compare,
    load_run,
    make_train,
    make_trainer,
    resume,
    run,
    sweep,
)

CONFIG = QUICK.replace(seeds=2, log_every=300)


@struct.dataclass
class PaidParams(environment.EnvParams):
    max_steps_in_episode: int = 5
    pay: float = 1.0


class PaidRing(Ring):
    """The reward is `pay` × (1 + action). The info has the step count and the action."""

    default_params = PaidParams()

    def __init__(self, cells=3):
        super().__init__(cells, terminate_at=-1)

    def step_env(self, key, state, action, params):
        obs, state, reward, done, _ = super().step_env(key, state, action, params)
        info = {"counts/steps": state.time, "is_success": action == 1, "row": obs}
        return obs, state, params.pay * jnp.float32(reward), done, info


class WalkWithTwoActions(Walk):
    action_space = spaces.Discrete(2, start=-1)


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    return run(
        CONFIG,
        env=PaidRing(),
        eval_env_params={"pay": 10, "max_steps_in_episode": 4},
        log_info=["counts/steps", "is_success"],
        out=tmp_path_factory.mktemp("measured"),
        progress=False,
    )


def test_score_comes_from_evaluation_environment(measured):
    assert measured.eval_return.tolist() == [80, 80]  # 4 steps of 10 × 2
    assert measured.metrics.episode_return.max() <= 10


def test_info_metrics_average_last_info_of_each_episode(measured):
    metrics = load_run(measured.folder).metrics
    assert (metrics.extras["counts/steps"] == 5).all()
    np.testing.assert_array_equal(metrics.extras["eval_counts/steps"][0], [np.nan, 4, np.nan, 4])
    assert (metrics.eval_is_success[:, -1] == 1).all()
    assert (metrics.is_success[:, 0] < 0.9).all() and (metrics.is_success[:, -1] > 0.9).all()


def test_measuring_does_not_change_training(measured):
    plain = run(CONFIG, env=PaidRing(), progress=False)
    assert_same(plain.params, measured.params)
    assert len({run.environment for run in compare({"a": plain, "b": measured}).runs}) == 2


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["is_succes"], "is_succes is not in the last info.*is_success"),
        (["row"], "row must be a single number"),
        (["loss"], "second metric loss"),
        (["=1+1"], "cannot name a metric"),
    ],
)
def test_invalid_log_info_is_rejected(names, message):
    with pytest.raises(InputError, match=message):
        make_trainer(CONFIG.replace(log_info=names), env=PaidRing())


def test_gymnasium_evaluation_of_compiled_training_resumes(tmp_path):
    class Ring3(Walk):
        action_space = spaces.Discrete(2)

        def step(self, action):
            _, _, *rest = super().step(action)
            return np.eye(3)[int(self.obs[0]) % 3], 100.0 * action, *rest

    environments = {"env": PaidRing(), "eval_env": Ring3, "progress": False}
    run(CONFIG, eval_env_params={"truncate_at": 3}, out=tmp_path, keep_state=True, **environments)
    with pytest.raises(InputError, match="pass it again as eval_env="):
        resume(tmp_path, total_steps=1_500, env=PaidRing())
    assert resume(tmp_path, total_steps=1_500, **environments).eval_return.tolist() == [300, 300]


def test_make_train_closes_evaluation_instances():
    open_instances = set()

    class TrackedWalk(Walk):
        def __init__(self):
            super().__init__()
            open_instances.add(self)

        def close(self):
            open_instances.discard(self)

    trained = make_train(CONFIG, env=Walk, eval_env=TrackedWalk)(jax.random.key(0))
    jax.effects_barrier()
    assert trained.eval_return == 7
    assert not open_instances


def test_report_plots_info_metrics_inside_its_directory(measured, tmp_path, command):
    assert command("report", measured.folder, "--figures", "figures")[0] == 0
    names = {path.stem for path in (tmp_path / "figures").iterdir()}
    assert {"logged-counts-steps", "logged-eval_is_success"} <= names


def test_sweep_ranks_training_environments_on_one_test(tmp_path):
    grid = {"env_params.pay": [-1.0, 1.0]}
    settings = {"env": PaidRing(), "eval_env_params": {"pay": 1.0}, "progress": False}
    result = sweep(CONFIG, grid, out=tmp_path, **settings)
    assert [point.result.eval_return[0] for point in result.ranking] == [10, 5]
    assert result.winner.config.env_params == {"pay": 1.0}


@pytest.mark.parametrize(
    ("env", "eval_env", "message"),
    [
        (PaidRing(3), PaidRing(4), r"observations .* shape \(3,\), but it has .* \(4,\)"),
        (Walk, WalkWithTwoActions, "3 actions from -1, but it has 2"),
    ],
)
def test_evaluation_environment_with_other_spaces_is_rejected(env, eval_env, message):
    with pytest.raises(InputError, match=message):
        make_trainer(CONFIG, env=env, eval_env=eval_env)


def test_threshold_follows_evaluation_environment():
    assert Config(env="Taxi-v4").solved_at == 8
    assert Config(env="Taxi-v4", eval_env_params={"is_rainy": True}).solved_at is None


def test_stored_eval_env_imports_nothing():
    stored = Config.from_stored(Config(eval_env="no_such_module:Env").as_dict())
    with pytest.raises(InputError, match="if you trust it, pass it again: `eval_env`"):
        make_trainer(stored)

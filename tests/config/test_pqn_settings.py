"""PQN ignores the replay settings. Release 0.3.0 overwrote them with the rollout's counts."""

import json
import shutil

import pytest
from helpers import assert_same

from purejaxdqn import Config, InputError, compare, load_run, resume, sweep
from purejaxdqn.sweeps.search_space import SearchSpace

PQN = Config(
    pqn=True,
    seeds=1,
    total_steps=64,
    num_envs=2,
    rollout_steps=8,
    epochs=3,
    minibatches=2,
    hidden=(),
    log_every=32,
    eval_every=0,
    eval_episodes=1,
)
ROLLOUT_COUNTS = {
    "train_every": 16,
    "buffer_size": 16,
    "batch_size": 8,
    "updates_per_round": 6,
    "learning_starts": 0,
}
LEGACY_PQN = PQN.replace(**ROLLOUT_COUNTS)  # `PQN`, as release 0.3.0 stored it
GRID = {"lr": [PQN.lr]}


@pytest.fixture(scope="module")
def legacy_sweep(tmp_path_factory):
    directory = tmp_path_factory.mktemp("legacy")
    result = sweep(LEGACY_PQN, GRID, out=directory, keep_state=True, progress=False)
    (stored,) = json.loads((directory / "sweep.json").read_text())["configs"]
    assert stored.items() >= ROLLOUT_COUNTS.items()
    return result


@pytest.fixture
def legacy_copy(legacy_sweep, tmp_path):
    return shutil.copytree(legacy_sweep.folder, tmp_path / "legacy")


def test_pqn_derives_schedule_and_keeps_replay_settings():
    assert PQN.update_schedule._asdict() == ROLLOUT_COUNTS | {"num_envs": 2, "prefill_count": 0}
    for name in ROLLOUT_COUNTS:
        assert getattr(PQN, name) == getattr(Config, name)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"minibatches": 3}, "16 steps, which must be a multiple of `minibatches` 3"),
        ({"total_steps": 15}, "at most `total_steps` 15"),
        ({"num_envs": 2**18, "total_steps": 2**22}, "2,097,152 steps"),
        ({"epochs": 100, "total_steps": 10**9}, "`epochs` × `minibatches` = 200 would make more"),
    ],
)
def test_pqn_rejects_invalid_rollout(overrides, message):
    with pytest.raises(InputError, match=message):
        PQN.replace(**overrides)


def test_can_resume_ignores_replay_settings_only_for_pqn():
    assert PQN.can_resume(LEGACY_PQN.replace(backend="xla"))
    assert not PQN.can_resume(LEGACY_PQN.replace(epochs=1))
    assert not Config().can_resume(Config(batch_size=8))


def test_sweep_merges_pqn_points_that_differ_in_replay_settings():
    space = SearchSpace({"pqn": [True, False], "batch_size": [16, 32]}, {}, None)
    assert [config.pqn for config in space.make_configs(Config, {})] == [True, False, False]


def test_legacy_run_extends(legacy_copy):
    result = resume(legacy_copy / "winner", total_steps=128, progress=False)
    assert (result.env_steps, result.updates) == (128, 48)


def test_legacy_sweep_resumes_with_current_config(legacy_sweep, legacy_copy):
    for directory in legacy_copy.glob("*/"):
        (directory / "summary.json").unlink()  # leaves each run unfinished, with its checkpoint
    result = sweep(PQN, GRID, out=legacy_copy, resume=True, keep_state=True, progress=False)
    assert_same(result.winner.params, legacy_sweep.winner.params)


def test_legacy_and_current_runs_compare_as_same_settings(legacy_sweep, tmp_path):
    current = sweep(PQN, GRID, out=tmp_path, progress=False).winner
    legacy = load_run(legacy_sweep.winner.folder)
    assert_same(current.params, legacy.params)
    comparison = compare({"legacy": [legacy], "current": [current]})
    assert comparison.as_dict()["differing_settings"] == {}

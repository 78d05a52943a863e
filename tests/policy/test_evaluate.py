"""`evaluate`, for runs, policies and plain functions, and their scores in a comparison."""

import json

import numpy as np
import pytest
from gym_envs import QUICK, Doors, Panel, Walk

from purejaxdqn import InputError, compare, evaluate, load_policy, report, run


def balance(obs):
    return int(obs[2] + 0.5 * obs[3] > 0)


def test_seed_plays_same_episodes_for_every_subject(finished):
    stored, policy = evaluate(finished.folder, episodes=5), load_policy(finished, seed=1)
    as_policy = evaluate(policy, episodes=5)
    as_function = evaluate(lambda obs: policy(obs), "CartPole-v1", episodes=5, seeds=2)
    assert len(as_policy.eval_return) == 3
    for other in (as_policy, as_function):
        assert other.eval_return[1] == pytest.approx(stored.eval_return[1])


def test_interval_includes_minimum_training_return(tmp_path):
    result = run(QUICK, env=Walk, seeds=2, out=tmp_path, progress=False)
    min_return = np.nanmin(result.metrics.episode_return)
    for subject in (result, tmp_path):
        evaluation = evaluate(subject, Walk, episodes=2)
        assert min_return <= evaluation.scores.mean.low < evaluation.eval_return.min()
    (tmp_path / "metrics.csv").unlink()
    assert evaluate(tmp_path, Walk, episodes=2).scores.mean.value == evaluation.scores.mean.value


def test_function_uses_native_observations_and_actions():
    observations = []
    evaluate(lambda obs: observations.append(obs) or (1, 5), Panel, episodes=1, seeds=1)
    assert len(observations) == 3
    assert all(map(Panel().observation_space.contains, observations))
    # More episodes than run in parallel, each with its own initial state.
    starts = set()
    evaluation = evaluate(lambda obs: starts.add(obs[1]) or -1, Walk, episodes=70, seeds=2)
    assert (evaluation.eval_return.tolist(), len(starts)) == ([-7, -7], 140)


def test_function_receives_mask_and_illegal_action_raises():
    def select_last_legal(obs, action_mask):
        return np.flatnonzero(action_mask)[-1]

    assert evaluate(select_last_legal, Doors, episodes=2, seeds=1).eval_return.tolist() == [3]
    with pytest.raises(InputError, match="chose 0, which is illegal at the observation 1"):
        evaluate(lambda obs: 0, Doors)


def test_compare_accepts_function_evaluation(finished, tmp_path):
    rule = evaluate(balance, "CartPole-v1", episodes=4, seeds=8)
    assert repr(rule).startswith("balance on CartPole-v1: ")
    comparison = compare({"agents": finished, "again": evaluate(finished, episodes=4)}, rule)
    assert comparison.runs[0].name == "balance"
    assert not comparison.differing_settings
    assert "balance is better than agents" in str(comparison)
    assert (
        json.loads(json.dumps(comparison.as_dict(), allow_nan=False))["runs"][0]["config"] is None
    )
    assert "balance" in report(finished, rule, out=tmp_path / "page.html").read_text()
    assert "balance has a mean return" in report(rule, out=tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        ([balance], {}, "pass `env`"),
        ([3], {}, "a run, a policy or a function"),
        ([balance, "CartPole-v1"], {"episodes": 0}, "from 1 to 10,000"),
        ([balance, "CartPole-v1"], {"lr": 1}, "does not take lr"),
        (["directory"], {"seeds": 1}, "a run has its own settings"),
        ([lambda obs: 2, Walk], {}, "from -1 to 1"),
        ([lambda obs: None, Walk], {}, "None is not an action"),
        ([lambda obs: 1, Walk], {"gymnasium": True}, "for built-in environments"),
    ],
)
def test_evaluate_rejects_invalid_arguments(arguments, options, cause):
    with pytest.raises(InputError, match=cause):
        evaluate(*arguments, **options)

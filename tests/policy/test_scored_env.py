"""Scoring on another environment than training's, and the outputs that name it."""

import json

import numpy as np
import pytest
from gym_envs import QUICK, Doors, Walk
from helpers import read_strict_json

from purejaxdqn import InputError, evaluate, load_policy, run
from purejaxdqn.cli.printing import print_result
from purejaxdqn.plotting import learning_curve

SHORT_EPISODES = {"max_steps_in_episode": 5}  # the pole cannot fall that soon


class CountingWalk(Walk):
    """Each step has the reward `pay`, and reports the number of steps so far."""

    def __init__(self, pay=1.0, truncate_at=7):
        super().__init__(truncate_at=truncate_at)
        self.pay = pay

    def reset(self, **options):
        self.step_count = 0
        return super().reset(**options)

    def step(self, action):
        obs, _, terminated, truncated, _ = super().step(action)
        self.step_count += 1
        return obs, self.pay, terminated, truncated, {"steps": self.step_count}


class ShortWalk(CountingWalk):
    def __init__(self, pay=1.0):
        super().__init__(pay, truncate_at=3)


@pytest.fixture(scope="module")
def transferred(tmp_path_factory):
    options = {"eval_env": ShortWalk, "eval_env_params": {"pay": 10}, "log_info": ["steps"]}
    out = tmp_path_factory.mktemp("transferred")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(learning_curve, "render_learning_curve", lambda result: b"")
        return run(QUICK, env=CountingWalk, solved_at=25, out=out, progress=False, **options)


def test_env_params_change_score_threshold_and_limits(command, finished):
    for subject in (finished.folder, load_policy(finished)):
        evaluation = evaluate(subject, env_params=SHORT_EPISODES, episodes=2)
        assert evaluation.eval_return.tolist() == [5, 5, 5]
        assert (evaluation.scale.solved, evaluation.scale.highest) == (None, 5)
        assert "on CartPole-v1 (max_steps_in_episode=5)" in repr(evaluation)
    flags = "evaluate", finished.folder, "--episodes=2", "--env-param", "max_steps_in_episode=5"
    assert "on CartPole-v1 (max_steps_in_episode=5)" in command(*flags)[1]
    assert json.loads(command(*flags, "--json")[1])["scored_env_params"] == SHORT_EPISODES


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--eval-env Acrobot-v1", "must have the observations"),
        ("--eval-env Acrobat-v1", "--eval-env 'Acrobat-v1' is unknown"),
        ("--env-param gravty=5", "--env-param"),
        ("--env-param gravity", "takes NAME=VALUE"),
        ("--env-param gravity=5 --gymnasium", "would differ"),
    ],
)
def test_evaluate_command_rejects_invalid_environment(command, finished, flags, message):
    status, _, stderr = command("evaluate", finished.folder, *flags.split())
    assert status == 2
    assert message in stderr


@pytest.mark.parametrize(
    ("options", "expected_return", "expected_threshold"),
    [
        ({}, 30, 25),
        ({"eval_env": ShortWalk}, 30, 25),
        ({"env_params": {"pay": 2}}, 6, None),
        ({"eval_env": CountingWalk, "solved_at": 7}, 7, 7),
    ],
)
def test_evaluate_defaults_to_evaluation_environment(
    transferred, options, expected_return, expected_threshold
):
    evaluation = evaluate(transferred, episodes=1, **options)
    assert evaluation.eval_return.tolist() == [expected_return]
    assert evaluation.scale.solved == expected_threshold


def test_only_evaluate_needs_custom_evaluation_environment(transferred):
    policy = load_policy(transferred.folder, env=CountingWalk)
    assert policy.to_onnx()
    with pytest.raises(InputError, match="pass it again as eval_env="):
        evaluate(transferred.folder, CountingWalk)
    assert evaluate(policy, eval_env=ShortWalk, episodes=1).eval_return.tolist() == [30]
    with pytest.raises(InputError, match="must have the observations"):
        evaluate(policy, eval_env=Doors)


def test_outputs_name_evaluation_environment_and_final_info(transferred, capsys):
    summary = read_strict_json(transferred.folder / "summary.json")
    assert "ShortWalk" in summary["scored_env"]
    assert summary["scored_env_params"] == {"pay": 10}
    assert summary["final_info"] == {"eval_steps": [3]}
    print_result(transferred)
    lines = capsys.readouterr().out.splitlines()
    assert "Greedy return over 2 episodes on ShortWalk (pay=10)" in lines
    assert ["eval_steps", "3"] in [line.split()[:2] for line in lines]
    assert transferred.plot().get_suptitle().endswith("evaluated on ShortWalk (pay=10)")
    np.testing.assert_equal((transferred.scale.lowest, transferred.training_scale.lowest), (30, 7))

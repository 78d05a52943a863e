"""The scale of an aggregate: human-normalised Atari scores, given ranges, and their conflicts."""

import json
from pathlib import Path

import numpy as np
import pytest

from benchmarks.synthetic import make_synthetic_result
from purejaxdqn import InputError, compare
from purejaxdqn.analysis.atari_games import REFERENCE_SCORES, find_game
from purejaxdqn.envs.registry import StoredEnvId

# Each has the human-normalised scores 0 and 1.
PONG, BREAKOUT, ALIEN = [-20.7, 14.6], [1.7, 30.5], [227.8, 7127.7]
NORMALIZED_SCORES = {"A": {"Alien": [0.2, 0.4], "Qbert": [0.9, 1.1], "Pong": [1.0, 1.2]}}


def make_result(returns, env, **settings):
    schedule = {"total_steps": 12_000, "log_every": 4_000, "eval_every": 6_000}
    return make_synthetic_result(returns, env=StoredEnvId(env), **schedule, **settings)


def get_scores(comparison):
    """Return the normalised scores of `comparison`, by method and then by environment."""
    methods = comparison.as_dict()["aggregate"]["methods"]
    return {
        method["method"]: {env: np.round(x, 5).tolist() for env, x in method["scores"].items()}
        for method in methods
    }


@pytest.mark.parametrize(
    ("expected", "names"),
    [
        ("Pong", ["ALE/Pong-v5", "PongNoFrameskip-v4", "Pong-v0", "pong", "PONG", "atari_pong"]),
        ("Pong", ["PongDeterministic-v4", "Pong-ramNoFrameskip-v4", "ale_py:ALE/Pong-v5"]),
        ("MsPacman", ["ms_pacman", "Ms. Pac-Man", "MsPacman-v5"]),
        ("UpNDown", ["up_n_down", "Up'n Down", "Up and Down"]),
        ("Jamesbond", ["Jamesbond", "James Bond", "james_bond"]),
        ("MontezumaRevenge", ["Montezuma’s Revenge", "montezuma_revenge"]),
        ("Qbert", ["Q*bert"]),
        ("Hero", ["H.E.R.O."]),
        (None, ["Breakout-MinAtar", "MinAtar/Breakout-v0", "pgx/minatar-breakout", "Pong-misc"]),
        (None, ["own:Pong", "pong_v3", "ALE/Pitfall2-v5", "ALE/Pacman-v5", "Pong (2)", ""]),
    ],
)
def test_find_game_recognizes_spellings(expected, names):
    assert {find_game(name) for name in names} == {expected}


def test_table_has_57_games_under_their_ale_names():
    pytest.importorskip("ale_py")
    import gymnasium

    assert len(REFERENCE_SCORES) == 57
    for game, (random, human) in REFERENCE_SCORES.items():
        assert find_game(gymnasium.spec(f"ALE/{game}-v5").kwargs["game"]) == game
        assert random < human


def test_spellings_of_game_are_merged_and_human_normalized():
    comparison = compare(
        {"A": {"pong": PONG, "Breakout": BREAKOUT}},
        {"B": {"Pong": [-3.05] * 2, "BreakoutNoFrameskip-v4": [59.3] * 2}},
    )
    assert get_scores(comparison) == {
        "A": {"pong": [0, 1], "Breakout": [0, 1]},
        "B": {"pong": [0.5, 0.5], "Breakout": [2, 2]},
    }
    assert len(comparison.pairs) == 2
    assert "BreakoutNoFrameskip-v4 as Breakout" in " ".join(comparison.as_dict()["notes"])


def test_two_spellings_within_method_are_rejected():
    with pytest.raises(InputError, match="A has scores for one Atari game under two names"):
        compare({"A": {"ALE/Pong-v5": PONG, "PongNoFrameskip-v4": PONG}})


@pytest.mark.parametrize("settings", [{}, {"env_params": {"noop_max": 30}, "eval_epsilon": 0.05}])
def test_trained_runs_are_human_normalized_with_external_scores(settings):
    runs = [
        make_result(PONG, "ALE/Pong-v5", **settings),
        make_result(BREAKOUT, "ALE/Breakout-v5", **settings),
    ]
    scores = get_scores(compare({"paper": {"pong": PONG, "breakout": BREAKOUT}, "ours": runs}))
    assert scores["ours"] == scores["paper"]
    assert list(scores["ours"].values()) == [[0, 1], [0, 1]]


@pytest.mark.parametrize(
    ("env", "env_params"), [("own:Pong", {}), ("ALE/Pong-v5", {"difficulty": 1})]
)
def test_custom_environment_or_game_variant_has_no_reference_scores(env, env_params):
    runs = [make_result(BREAKOUT, "ALE/Breakout-v5"), make_result(ALIEN, "ALE/Alien-v5")]
    aggregate = compare({"ours": [*runs, make_result(PONG, env, env_params=env_params)]}).aggregate
    assert list(aggregate.normalization) == ["ALE/Breakout-v5", "ALE/Alien-v5"]


def test_environment_without_reference_is_excluded_until_it_has_range():
    scores = {"A": {"ALE/Carnival-v5": [400, 800], "ALE/Pong-v5": PONG, "ALE/Alien-v5": ALIEN}}
    comparison = compare(scores)
    assert list(comparison.aggregate.normalization) == ["ALE/Pong-v5", "ALE/Alien-v5"]
    assert "The aggregate excludes ALE/Carnival-v5" in str(comparison)

    comparison = compare(scores, normalize={"ALE/Carnival-v5": (400, 600), "pong": (-20.7, 49.9)})
    assert list(get_scores(comparison)["A"].values()) == [[0, 2], [0, 0.5], [0, 1]]
    assert "returns given for ALE/Carnival-v5 and ALE/Pong-v5" in " ".join(str(comparison).split())


@pytest.mark.parametrize("other_env", ["X", "ALE/Pong-v5"])
def test_best_seed_scale_applies_to_all_environments_if_one_needs_it(other_env):
    comparison = compare({"A": {"CartPole-v1": [100, 200], other_env: [-5, 5]}})
    assert get_scores(comparison) == {"A": {"CartPole-v1": [0.5, 1], other_env: [0, 1]}}


@pytest.mark.parametrize(
    ("envs", "options", "message"),
    [
        ("XYZ", {"normalize": {"X": (0, 1), "Y": (0, 1)}}, "for X and Y but not for Z"),
        (["pong"], {"normalize": {"pong": (0, 1), "Pong-v4": (0, 2)}}, "two ranges for pong"),
        ("XY", {"normalize": {"X": (0, 1)}, "normalized": True}, "remove one of the two"),
        ("XY", {"normalized": "yes"}, "must be True, False or None"),
        (["asterix", "breakout", "freeway"], {}, "may be Atari or MinAtar games"),
    ],
)
def test_conflicting_or_ambiguous_scale_is_rejected(envs, options, message):
    with pytest.raises(InputError, match=message):
        compare({"A": dict.fromkeys(envs, (30, 40))}, **options)


def test_command_requires_declaration_of_normalized_atari_scores(command):
    rows = [f"A,{env},{x}" for env, scores in NORMALIZED_SCORES["A"].items() for x in scores]
    Path("scores.csv").write_text("\n".join(["method,env,score", *rows]))
    status, _, stderr = command("compare", "scores.csv")
    assert status == 2
    assert "already normalised, pass --normalized" in stderr

    def get_aggregate(flag):
        return json.loads(command("compare", "scores.csv", "--json", flag)[1])["aggregate"]

    assert get_aggregate("--normalized")["methods"][0]["scores"] == NORMALIZED_SCORES["A"]
    assert get_aggregate("--no-normalized")["scale"] == "human"


def test_agent_that_scores_no_points_is_accepted():
    assert compare({"A": {"Alien": [0, 0], "Qbert": [0, 0]}}).aggregate.methods[0].mean.value < 0


def test_normalized_scores_ignore_limits_of_environment():
    scores = {"A": {"Acrobot-v1": [0.5, 1, np.nan], "X": [2, 3]}}
    comparison = compare(scores, normalized=True)
    assert get_scores(comparison) == {"A": {"Acrobot-v1": [0.5, 1, 0], "X": [2, 3]}}
    assert comparison.runs[0].scores.solved is None


def test_normalized_scores_are_converted_to_returns_beside_trained_runs():
    runs = {"ours": [make_result(PONG, "ALE/Pong-v5"), make_result(ALIEN, "ALE/Alien-v5")]}
    comparison = compare(runs, NORMALIZED_SCORES, normalized=True)
    assert get_scores(comparison) == {
        "A": {"ALE/Pong-v5": [1, 1.2], "ALE/Alien-v5": [0.2, 0.4]},
        "ours": {"ALE/Pong-v5": [0, 1], "ALE/Alien-v5": [0, 1]},
    }
    assert comparison.pairs[0].difference.value == pytest.approx(0.6 * 35.3)


@pytest.mark.parametrize(
    ("external", "message"),
    [
        ({}, "describes external scores, but there are none"),
        ({"A": {"CartPole-v1": [1]}}, "other runs on CartPole-v1 have returns"),
        ({"A": {"Alien": ALIEN}}, "the median of A is 3,678"),
    ],
)
def test_normalized_is_rejected_if_it_cannot_apply(external, message):
    with pytest.raises(InputError, match=message):
        compare(make_result([9], "CartPole-v1"), external, normalized=True)

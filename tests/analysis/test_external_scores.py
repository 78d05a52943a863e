"""External scores as CSV files, data frames and arrays."""

import numpy as np
import pandas as pd
import pytest

from purejaxdqn import InputError, compare

VALID_CSV = "method,env,score\nPPÖ,Game-v0,1234.5\nPPÖ,Game-v0,-2\n"


def round_trip_scores(path, content):
    """Write `content` to `path`, and return each run's name, environment and scores."""
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    runs = compare(path).runs
    return [(run.name, run.environment, run.result.eval_return.tolist()) for run in runs]


@pytest.mark.parametrize(
    "content",
    [
        VALID_CSV,
        VALID_CSV.replace("Ö", "O\u0308", 1),
        "\ufeff" + VALID_CSV.replace("\n", "\r\n") + ",,\r\n\r\n",
        VALID_CSV.replace("\n", "\r").rstrip(),
        VALID_CSV.replace(",", "\t"),
        "Final scores; exported today\n# a comment\n\n" + VALID_CSV,
        VALID_CSV.replace("Game-v0", "Game\u2011v0\u200b", 1),
        "sep=;\n" + VALID_CSV.replace(",", ";"),
        "Method;Env;Score;;\nPPÖ;Game-v0;1.234,5;;\nPPÖ;Game-v0;−2;;\n",
        "method;env;score\nPPÖ;Game-v0;1\u202f234,50\nPPÖ;Game-v0;-2,00E+00\n",
        '\n,"score", "env",method ,seed,note\n0,"1,234.5",Game-v0, PPÖ ,,"a, b"\n1,-2,Game-v0,PPÖ',
    ],
)
def test_csv_dialects_give_equal_scores(content, tmp_path):
    assert round_trip_scores(tmp_path / "scores.CSV", content) == [("PPÖ", "Game-v0", [1234.5, -2])]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (VALID_CSV.encode("utf-16"), "CSV UTF-8"),
        (VALID_CSV.encode("cp1252"), "CSV UTF-8"),
        ("", "it has nothing"),
        ("method,env,score\n", "no scores"),
        (VALID_CSV.replace("score", "return"), "must name method, env and score"),
        (VALID_CSV.replace("score", "score,Score"), "two columns called score"),
        (VALID_CSV.replace("1234.5", "1234,5"), "line 2 has more cells"),
        (VALID_CSV.replace("1234.5", '"1,234"'), "line 2: the score 1,234 is ambiguous"),
        ("method;env;score\nA;B;1.234\n", "ambiguous"),
        ("method;env;score\nA;B;1,5\nA;B;1.5\n", "not in the same format"),
        (VALID_CSV.replace("-2", "#DIV/0!"), "line 3: the score '#DIV/0!' is not a number"),
        (VALID_CSV.replace("-2", ""), "line 3 has no score"),
        (VALID_CSV.replace("-2", "1e99"), "must be finite"),
        (VALID_CSV + ",Game-v0,3", "line 4 has no method"),
        (VALID_CSV + "ppÖ,Game-v0,3", "differ only in letter case"),
        (VALID_CSV + '"PP', "not valid CSV"),
        ("method,env,seed,score\nA,B,1,5\nA,B,1,6\n", "line 3 repeats"),
        ("method,env,step,score\nA,B,1000,5\nA,B,1007,6\n", "add a column seed"),
        ("method,env,step,score\nA,B,0.5,5\n", "a non-negative integer, not 0.5"),
    ],
)
def test_invalid_or_ambiguous_csv_is_rejected(content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        round_trip_scores(tmp_path / "scores.csv", content)


def test_step_column_gives_curves_and_final_scores(tmp_path):
    rows = ["7,20.000,3", "7,0,1", "8,0,2", "8,10.000,5", "8,20.000,6", "9,0,4", "9,20.000,nan"]
    path = tmp_path / "scores.csv"
    path.write_text(
        "\n".join(["method,env,seed,step,score", *(f"A,cartpole-v1,{row}" for row in rows)])
    )
    (run,) = compare(path).runs
    assert (run.environment, run.scale.solved, run.scores.diverged) == ("CartPole-v1", 475, [2])
    steps, returns = run.result.get_curve("eval_return", run.scale)
    assert steps.tolist() == [0, 10_000, 20_000]
    assert returns.tolist() == [[1, 1, 3], [2, 5, 6], [4, 4, 0]]


def test_arrays_and_frame_give_equal_comparisons():
    arrays = {"A": {"x": [1, 2], "Pendulum-v1": np.array([3, np.nan])}}
    frame = pd.DataFrame({"method": "A", "env": ["x", "x", "Pendulum-v1", "Pendulum-v1"]})
    assert str(compare(arrays)) == str(compare(frame.assign(score=[1, 2, 3, np.nan])))


@pytest.mark.parametrize("scores", [[1, 2], {"x": [[1, 2]]}, {"x": []}])
def test_arrays_of_wrong_shape_are_rejected(scores):
    with pytest.raises(InputError, match="for each seed"):
        compare({"A": scores})

"""Score files with truncated seeds, inconsistent spellings or another library's format."""

import numpy as np
import pytest

from benchmarks.synthetic import make_synthetic_result, save_run
from purejaxdqn import InputError, compare

HEADER = "method,env,seed,step,score"


def write_csv(path, rows, header=HEADER):
    path.write_text("\n".join([header, *rows]), "utf-8")
    return path


def make_rows(method, final_steps, env="G"):
    """Return one seed for each of `final_steps`, with a row every 100 steps."""
    return [
        f"{method},{env},{seed},{step},{step / 10}"
        for seed, final_step in enumerate(final_steps)
        for step in [*range(0, final_step, 100), final_step]
    ]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (make_rows("A", [1000, 100]), "seed 1 of A ends at step 100, but A reaches step 1,000"),
        (make_rows("A", [10_000, 9_800]), "seed 1 of A ends at step 9,800"),
        (make_rows("A", [100, 100]) + make_rows("B", [1000]), "A ends at step 100, but B reaches"),
        (["A,G,7,100,5", "A,G,8,1000,9"], "seed 7 of A ends at step 100"),
    ],
)
def test_truncated_seed_is_rejected(rows, message, tmp_path):
    with pytest.raises(InputError, match=message):
        compare(write_csv(tmp_path / "scores.csv", rows))


def test_truncated_method_is_rejected_against_other_file_or_run(tmp_path):
    short = write_csv(tmp_path / "short.csv", make_rows("A", [100, 100], "CartPole-v1"))
    long = write_csv(tmp_path / "long.csv", make_rows("B", [1000], "CartPole-v1"))
    for other in (long, make_synthetic_result([9, 10])):
        with pytest.raises(InputError, match="A ends at step 100, but"):
            compare(short, other)


def test_episode_ends_diverged_seeds_and_other_environments_may_end_earlier(tmp_path):
    rows = [*make_rows("A", [1000, 970]), "A,G,2,100,nan", *make_rows("A", [100], env="H")]
    first, second = compare(write_csv(tmp_path / "scores.csv", rows)).runs
    np.testing.assert_array_equal(first.result.eval_return, [100, 97, np.nan])
    assert second.result.eval_return.tolist() == [10]


@pytest.mark.parametrize("column", ["timesteps", "Global Step", "iteration"])
def test_step_column_with_another_name_is_rejected(column, tmp_path):
    path = write_csv(tmp_path / "x.csv", ["A,G,10,1", "A,G,20,9"], f"method,env,{column},score")
    with pytest.raises(InputError, match="rename it to step"):
        compare(path)


@pytest.mark.parametrize(
    ("first", "second"),
    [("1", "1.0"), ("1", "01"), ("1", "1.000"), ("1", '"1,0"'), ("1000", "1e3"), ("a b", "a\xa0b")],
)
def test_seed_spellings_are_merged(first, second, tmp_path):
    path = write_csv(tmp_path / "scores.csv", [f"A,G,{first},0,1", f"A,G,{second},100,9"])
    assert compare(path).runs[0].result.eval_return.tolist() == [9]


def test_large_seeds_stay_distinct(tmp_path):
    path = write_csv(tmp_path / "scores.csv", [f"A,G,{2**63},0,0", f"A,G,{2**63 + 1},0,1"])
    assert compare(path).runs[0].result.eval_return.tolist() == [0, 1]


@pytest.mark.parametrize("name", ["My\xa0X-1", "My  X-1", "My X\u20131", "My \u200bX\u200d-1\0"])
def test_name_spellings_are_merged(name, tmp_path):
    path = write_csv(tmp_path / "scores.csv", ["My X-1,My X-1,0,0,1", f"{name},{name},1,0,2"])
    runs = compare(path, {"B": {name: [0, 0]}}).runs
    assert [(run.name, run.environment, run.rank) for run in runs] == [
        ("My X-1", "My X-1", 1),
        ("B", "My X-1", 2),
    ]


def test_names_that_differ_in_case_between_sources_are_rejected():
    with pytest.raises(InputError, match="'MyGame' and 'mygame' differ only in letter case"):
        compare({"A": {"MyGame": [1]}}, {"B": {"mygame": [2]}})


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("0.monitor.csv", b'#{"t_start": 1.5, "env_id": "CartPole-v1"}\nr,l,t\n20,20,0.1\n'),
        ("baseline.json", b'[{"Iteration": 0, "Value": 1.5, "Agent": "DQN"}]'),
        ("evaluations.npz", b"PK\x03\x04\xff\xfe"),
        ("events.out.tfevents.1", b"\x18\x00\x00\x00"),
        ("scores.xlsx", b"PK\x03\x04"),
    ],
)
def test_error_for_other_format_lists_required_columns(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    for source in (tmp_path / name, tmp_path):
        with pytest.raises(InputError, match="method, env and score"):
            compare(source)


def test_error_for_file_in_run_suggests_directory(tmp_path):
    directory = save_run(make_synthetic_result([9]), tmp_path / "run")
    with pytest.raises(InputError, match="is part of a run; give the directory"):
        compare(directory / "summary.json")

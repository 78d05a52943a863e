"""Nested values of `env_params` keep their types through Python, flags, TOML and JSON."""

import json
from pathlib import Path

import pytest
from gym_envs import QUICK, Walk
from hypothesis import given
from hypothesis import strategies as st

from purejaxdqn import Config, InputError, load_run, resume, run
from purejaxdqn.cli.init_from import make_config
from purejaxdqn.config.env_params import format_value, to_plain
from purejaxdqn.config.formatting import format_env_params
from purejaxdqn.config.parsing import format_toml, parse_setting, read_settings
from purejaxdqn.config.settings import SETTINGS, SaveOptions
from purejaxdqn.storage.run_directory import RunDirectory, RunRecord

NESTED = {"size": (5, 5), "goal": None, "config": {"lanes": [1, 2.0, "3"], "costs": {7: True}}}
strings = st.sampled_from(["", "5", "None", "none", "true", "[a", "a b", " a", "'a'", "é", 'a"]'])
values = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | st.floats(-1e9, 1e9) | strings,
    lambda items: (
        st.lists(items, max_size=3)
        | st.tuples(items, items)
        | st.dictionaries(strings | st.integers(0, 3), items, max_size=3)
    ),
    max_leaves=6,
)


class AnyWalk(Walk):
    def __init__(self, x=0):
        super().__init__()


def parse_flags(*arguments):
    return to_plain(parse_setting(SETTINGS["env_params"], list(arguments)))


@given(value=values)
def test_value_survives_every_format(value, tmp_path_factory):
    config = Config(env_params={"x": value})
    path = tmp_path_factory.getbasetemp() / "env_params.toml"
    path.write_text(format_toml(config), "utf-8")
    copies = [
        Config.from_stored(json.loads(json.dumps(config.as_dict()))),
        Config(**read_settings(path)),
        Config(env_params=parse_flags(f"x={format_value(config.env_params['x'])}")),
    ]
    for copy in copies:
        assert repr(to_plain(copy.env_params["x"])) == repr(value)
        assert hash(copy) == hash(config)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["x=[1,2.5]"], [1, 2.5]),
        (["x=(5,", "5)"], (5, 5)),  # split by the shell
        (["x=[SFF,FFG]"], ["SFF", "FFG"]),  # unquoted by the shell
        (['x={"a": {"b": true, "c": null}}'], {"a": {"b": True, "c": None}}),
        (["x={'a': False}"], {"a": False}),
        (["x=None"], None),
        (["x=none"], "none"),
        (["x='None'"], "None"),
        (["x=4x4"], "4x4"),
    ],
)
def test_flag_is_parsed(arguments, expected):
    assert repr(parse_flags(*arguments, "y=1")) == repr({"x": expected, "y": 1})


@pytest.mark.parametrize("text", ["[1,", "{a=1}", "[print(1)]", "[" * 500, "{1, 2}", "[1e999]"])
def test_malformed_flag_is_rejected(text):
    with pytest.raises(InputError, match="`env_params` x"):
        parse_flags(f"x={text}")


def test_settings_file_is_parsed(tmp_path):
    path = tmp_path / "settings.toml"
    path.write_text(
        '[env_params]\nsize = "(5, 5)"\ngoal = "None"\n'
        '[env_params.config]\nlanes = [1, 2.0, "3"]\nseed = "None"\n'
    )
    expected = NESTED | {"config": {"lanes": [1, 2.0, "3"], "seed": None}}
    assert repr(to_plain(read_settings(path)["env_params"])) == repr(dict(sorted(expected.items())))


def test_key_order_does_not_change_name_of_environment():
    first, second = (Config(env_params={"x": x}) for x in ({"a": 1, "b": 2}, {"b": 2, "a": 1}))
    assert format_env_params(first.env_params) == format_env_params(second.env_params)


def test_init_from_merges_evaluation_parameters(tmp_path):
    source = Config(eval_env_params={"gravity": 5, "length": 1})
    RunDirectory(tmp_path).write_record(RunRecord(source, SaveOptions(), [], {}))
    config = make_config(init_from=str(tmp_path), eval_env_params={"length": 2})
    assert config.eval_env_params == {"gravity": 5, "length": 2}


def test_sweep_over_nested_values_is_reported(command):
    flags = ["--env", "test_env_params:AnyWalk", "--eval-env", "test_env_params:AnyWalk"]
    Path("quick.toml").write_text(format_toml(QUICK), "utf-8")
    grid = ['env_params.x={"a":', '1,"b":2},None,[1,2]']
    assert command("sweep", "--config", "quick.toml", *flags, "--grid", *grid, "--out", "s")[0] == 0
    values = [load_run(path).config.env_params["x"] for path in sorted(Path("s").glob("?_*"))]
    assert values == [{"a": 1, "b": 2}, None, [1, 2]]
    assert command("report", "s")[0] == 0


def test_environment_receives_plain_values_also_after_resume(tmp_path):
    class CheckedWalk(Walk):
        def __init__(self, **arguments):
            super().__init__()
            assert repr(arguments) == repr(dict(sorted(NESTED.items())))
            arguments["config"]["lanes"].clear()  # must affect no other instance

    run(QUICK, env=CheckedWalk, env_params=NESTED, out=tmp_path, keep_state=True, progress=False)
    resume(tmp_path, env=CheckedWalk, total_steps=1_300, progress=False)
    assert load_run(tmp_path).config.env_params == NESTED

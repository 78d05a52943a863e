"""Settings as text: flags, TOML files, and hints for unknown names."""

import dataclasses
import re
from pathlib import Path

import pytest
from helpers import SMALL

from purejaxdqn import Config, InputError
from purejaxdqn.config.parsing import format_flags, format_toml, parse_setting, read_settings
from purejaxdqn.config.settings import SETTINGS
from purejaxdqn.config.unused import get_unused_reason


@pytest.fixture
def toml_path(tmp_path):
    return tmp_path / "settings.toml"


@pytest.mark.parametrize("text", ["200000", "200_000", "2e5", "2E5", "200,000", " 2.0e+5 "])
def test_count_notations_parse_to_int(text):
    assert repr(parse_setting(SETTINGS["total_steps"], text)) == "200000"


@pytest.mark.parametrize("arguments", [["128", "256"], ["128,256"], ["[128,", "256]"], ["128 256"]])
def test_layer_size_notations_parse_to_tuple(arguments):
    assert parse_setting(SETTINGS["hidden"], arguments) == (128, 256)


@pytest.mark.parametrize(
    ("name", "text"), [("total_steps", "200.000"), ("hidden", "1,024"), ("gamma", "0,99")]
)
def test_parse_setting_rejects_ambiguous_number(name, text):
    with pytest.raises(InputError, match=f"`{name}`.*{text}"):
        parse_setting(SETTINGS[name], text)


def test_toml_round_trip_preserves_config(toml_path):
    config = dataclasses.replace(
        SMALL,
        lr=1 / 3e5,
        double=False,
        hidden=(),
        seed=2**32 - 1,
        env_params={"length": 1e-5, "desc": "1e3/", "is_slippery": False, "size": 4},
        head="c51",
        v_max=7.5,
    )
    toml_path.write_text(format_toml(config), encoding="utf-8")
    assert Config(**read_settings(toml_path)) == config


def test_flags_round_trip_preserves_used_settings(monkeypatch, command):
    config = Config.from_preset("rainbow", env="Acrobot-v1", env_params={"dt": 0.1}, v_min=-80)
    config = dataclasses.replace(config, double=False, hidden=(), lr=Config.lr)
    unused = {name: getattr(Config(), name) for name in SETTINGS if get_unused_reason(name, config)}
    trained = []
    monkeypatch.setattr("purejaxdqn.run", lambda config, **_: trained.append(config), raising=False)
    monkeypatch.setattr("purejaxdqn.cli.printing.print_result", print)

    status, _, _ = command("train", *format_flags(config))
    assert status == 0
    assert trained == [config.replace(**unused)]


def test_file_selects_and_overrides_preset(toml_path):
    toml_path.write_text('preset = "rainbow"\nnoisy = false\n[env_params]\nlength = 1.5')
    config = Config.from_preset(**read_settings(toml_path))
    assert (config.head, config.noisy, config.env_params) == ("c51", False, {"length": 1.5})


def test_read_settings_accepts_bom_crlf_and_key_variants(toml_path):
    text = '\ufeff# più passi\r\ntotal-steps = 3e5\r\nLR = "1e-3"\r\nhidden = [64]\r\n'
    toml_path.write_bytes(text.encode())
    assert read_settings(toml_path) == {"total_steps": 300_000, "lr": 1e-3, "hidden": (64,)}


def test_read_settings_accepts_scalar_hidden_and_decimal_env_param(toml_path):
    toml_path.write_text("hidden = 64\nenv_params = { length = 1.000 }")
    assert read_settings(toml_path) == {"hidden": (64,), "env_params": {"length": 1}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"gama = 0.9", "did you mean gamma"),
        (b"learning_rate = 0.1", "did you mean lr"),
        (b"gamma = 7", "gamma must be at most 1"),
        (b"seeds = [2, 3]", "seeds takes one value"),
        (b"seeds = [42]", "one value, not a list; seeds is the number of agents"),
        (b"lr = [1e-3]", "one value, not a list; a sweep"),
        (b"double = [true]", "one value, not a list"),
        (b'hidden = ""', "is empty"),
        (b"hidden = [[64, 64], [128]]", "one list of sizes"),
        (b'hidden = "[64, 64], [128]"', "one list of sizes"),
        (b"buffer_size = 10.000", "ambiguous"),
        (b"env_params = { max_steps_in_episode = 1.000 }", "ambiguous"),
        (b"lr = 1\ndouble = True", "line 2"),
        (b"[train]\nlr = 1", "top level"),
        (b"num_envs = 1\nnum-envs = 2", "twice"),
        ("lr = 1".encode("utf-16"), "UTF-8"),
        pytest.param(b"#" * 200_000, "too large", id="oversized"),
    ],
)
def test_invalid_file_raises_with_path_and_cause(toml_path, content, message):
    toml_path.write_bytes(content)
    with pytest.raises(InputError, match=rf"settings\.toml: .*{message}"):
        read_settings(toml_path)


@pytest.mark.parametrize(
    ("name", "expected_setting"),
    [
        ("ddqn", "double"),
        ("total_timesteps", "total_steps"),
        ("target_update_interval", "target_every"),
        ("exploration_fraction", "eps_decay_steps"),
        ("fill_buffer", "learning_starts"),
        ("envs", "num_envs"),
        ("polyak", "tau"),
        ("prioritised", "prioritized"),
        # Each of these resembles a setting with another meaning.
        ("learning_steps", None),
        ("save_every", None),
        ("priority_eps", None),
    ],
)
def test_unknown_name_suggests_only_equivalent_setting(command, name, expected_setting):
    Path("c.toml").write_text(f"{name} = 1")
    for line in (f"train --{name} 1", "train --config c.toml", f"sweep --grid {name}=1"):
        _, _, stderr = command(*line.split())
        hint = re.sub(r"\(see .*|An environment's.*", "", stderr.partition(";")[2])
        if expected_setting is None:
            assert hint == ""
        else:
            assert expected_setting in hint.replace("-", "_")


def test_misspelled_flag_gets_hint_with_colored_help(command, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("PYTHON_COLORS", "1")
    _, _, stderr = command("train", "--gama", "0.9")
    assert "did you mean --gamma?" in stderr

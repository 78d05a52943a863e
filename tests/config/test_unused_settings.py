"""A setting that the user sets explicitly must have an effect."""

from pathlib import Path

import pytest
from helpers import SMALL

from purejaxdqn import Config, InputError, run
from purejaxdqn.config.parsing import format_toml
from purejaxdqn.config.settings import SETTINGS
from purejaxdqn.config.unused import _make_rules

# With this fixture, a missing error ends the test before it compiles.
pytestmark = pytest.mark.usefixtures("config_probe")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --head c51 --huber", "--huber would change nothing with --head c51"),
        ("train --noisy --eps-end 0.1", "--eps-end would change nothing with --noisy"),
        ("train --preset rainbow --eps-end 0.1", "with --noisy"),
        ("train --atoms 51", "--atoms would change nothing"),
        ("train --channels 8", "has no image observations"),
        ("train --lr-end 1e-5 --lr-decay-steps 0", "with --lr-decay-steps 0"),
        ("train --config alpha.toml", "--priority-alpha would change nothing"),
        # The message mentions --epochs, but it is the file's `pqn` that disables `batch_size`.
        ("train --config pqn.toml --epochs 2", "--batch-size would change nothing"),
        ("sweep --grid channels=8,16", "--channels would change nothing"),
        ("sweep --grid lr=1e-4,1e-3 --v-max 9", "--v-max would change nothing"),
    ],
)
def test_command_rejects_unused_setting(command, line, message):
    Path("alpha.toml").write_text("priority_alpha = 0.3")
    Path("pqn.toml").write_text("pqn = true\nbatch_size = 64")
    status, _, stderr = command(*line.split())
    assert status == 2
    assert message in stderr
    assert not Path("runs").exists()


def test_run_rejects_unused_keyword():
    with pytest.raises(InputError, match="`atoms` would change nothing"):
        run(SMALL, atoms=11)


def test_stored_config_may_hold_unused_settings(config_probe):
    rainbow = Config.from_preset("rainbow", env="MountainCar-v0")
    Path("stored.toml").write_text(format_toml(rainbow), encoding="utf-8")
    assert config_probe("train --config stored.toml") == rainbow


def test_flag_may_disable_setting_from_file(config_probe):
    Path("base.toml").write_text("eps_end = 0.1")
    assert config_probe("train --config base.toml --noisy").noisy


def test_sweep_accepts_setting_used_by_some_point(config_probe):
    assert config_probe("sweep --grid head=scalar,c51 --huber --atoms 11").huber


def test_rules_name_only_declared_settings():
    for rule in _make_rules(Config()):
        assert {*rule.unused, *rule.disabled_by} <= SETTINGS.keys()

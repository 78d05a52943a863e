"""Presets and derived settings, through each way of overriding a setting."""

import copy
import dataclasses
import pickle
from pathlib import Path

import optax
import pytest
from tiny_envs import make_ring

from purejaxdqn import Config, resume, run, sweep
from purejaxdqn.config.parsing import format_toml
from purejaxdqn.config.resolution import resolve_config
from purejaxdqn.envs.registry import ENVIRONMENTS


def test_default_preset_depends_on_env():
    assert Config.from_preset() == Config.from_preset("Lesson") == Config()
    assert Config.from_preset("lesson", env="Acrobot-v1") == Config(env="Acrobot-v1")
    tuned = Config.from_preset("tuned", env="acrobot-v1")
    assert Config.from_preset(env="Acrobot-v1", lr=1) == dataclasses.replace(tuned, lr=1)
    assert tuned.total_steps == 100_000


@pytest.mark.parametrize("preset", ["tuned", "offline"])
def test_iqn_keeps_recurrent_batch_size(preset):
    recurrent = Config.from_preset(preset, recurrent=True)
    iqn = Config.from_preset(preset, recurrent=True, head="iqn")
    assert (iqn.batch_size, iqn.atoms) == (recurrent.batch_size, 8)


@pytest.mark.parametrize("env", ["CartPole-v1", "DeepSea-bsuite"])
def test_bootstrapped_preset_with_one_member_uses_epsilon(env):
    assert Config.from_preset("bootstrapped", env=env).eps_end == 0
    single = Config.from_preset("bootstrapped", env=env, ensemble_size=1)
    assert single.eps_end == Config.from_preset("tuned", env=env).eps_end > 0


def test_resolve_config_applies_overrides_then_preset_then_defaults():
    settings = resolve_config("rainbow", {"env": "acrobot-v1", "n_step": 7, "v_max": None})
    assert (settings.env, settings.n_step) == ("Acrobot-v1", 7)
    assert (settings.hidden, settings.head) == ((256, 32), "c51")
    assert (settings.seeds, settings.v_min, settings.v_max) == (Config.seeds, -200, 0)


@pytest.mark.parametrize("env", ENVIRONMENTS)
def test_rainbow_enables_all_components(env):
    config = Config.from_preset("rainbow", env=env)
    assert config.algorithm.endswith("-step, dueling, prioritized, noisy, c51)")
    assert config.double


def test_preset_schedules_scale_with_total_steps(config_probe):
    tuned = Config.from_preset(env="Acrobot-v1")
    for config in (
        config_probe("train --env Acrobot-v1 --total-steps 1e6"),
        config_probe("sweep --env Acrobot-v1 --grid total_steps=1e6"),
        config_probe(lambda: run(tuned, total_steps=10**6)),
        config_probe(lambda: sweep(tuned, {"total_steps": [10**6]})),
        dataclasses.replace(tuned, total_steps=10**6),
    ):
        assert config.lr_decay_steps == config.priority_beta_steps == config.buffer_size == 10**6
        assert (config.log_every, config.eps_decay_steps) == (10_000, tuned.eps_decay_steps)
    short = Config.from_preset(env="Breakout-MinAtar", total_steps=50_000)
    assert (short.lr_decay_steps, short.eps_decay_steps) == (50_000, 2_500)


def test_overridden_schedule_does_not_scale(config_probe):
    tuned = Config.from_preset("tuned")
    decay_steps = tuned.lr_decay_steps
    config = config_probe(lambda: run(tuned, total_steps=10**6, lr_decay_steps=decay_steps))
    assert config.lr_decay_steps == decay_steps
    assert dataclasses.replace(config, total_steps=10**5).lr_decay_steps == decay_steps


def test_dataclasses_replace_ignores_unchanged_value():
    tuned = Config.from_preset("tuned")
    overrides = {"total_steps": 10**5, "lr_decay_steps": float(tuned.lr_decay_steps)}
    assert dataclasses.replace(tuned, **overrides).lr_decay_steps == 10**5
    assert tuned.replace(**overrides).lr_decay_steps == tuned.lr_decay_steps


def test_copies_keep_preset_and_equality_ignores_it():
    tuned = Config.from_preset("tuned", seeds=2)
    for duplicate in (copy.deepcopy(tuned), pickle.loads(pickle.dumps(tuned))):
        assert duplicate == tuned
        assert (duplicate.is_derived("lr"), duplicate.is_derived("seeds")) == (True, False)
        assert duplicate.replace(total_steps=10**5).lr_decay_steps == 10**5
    explicit = Config(**tuned.as_dict())
    assert (explicit, hash(explicit)) == (tuned, hash(tuned))
    assert explicit.replace(total_steps=10**5).lr_decay_steps == tuned.lr_decay_steps


def test_preset_lr_end_scales_with_lr():
    assert Config.from_preset(env="Breakout-MinAtar", lr=1e-5).lr_end == 1e-7


def test_preset_eps_end_is_at_most_eps_start():
    assert Config.from_preset("tuned", eps_start=0.1).eps_end == 0.1


def test_fixed_rate_optimizer_disables_preset_lr_decay(config_probe):
    config = config_probe(lambda: run(Config.from_preset("tuned"), optimizer=optax.sgd(0.1)))
    assert config.lr_decay_steps == 0


def test_scalar_head_settings_override_preset_c51(config_probe):
    tuned = Config.from_preset(env="Breakout-MinAtar")
    assert (tuned.head, tuned.atoms) == ("c51", 31)
    for config in (
        config_probe("train --env Breakout-MinAtar --munchausen"),
        config_probe("train --env Breakout-MinAtar --no-huber"),
        config_probe("train --env Breakout-MinAtar --normalize-reward"),
        config_probe("train --env Breakout-MinAtar --pqn"),
        config_probe(lambda: sweep(tuned, {"munchausen": [False, True]})),
        config_probe(lambda: run(tuned, loss=lambda online, _, batch: online(batch.obs)[:, 0])),
    ):
        assert config.head == "scalar"
    assert tuned.replace(head="quantile").atoms == Config.atoms
    assert tuned.replace(head="c51", munchausen=False).atoms == 31
    assert tuned.replace(head="scalar").huber


def test_extended_run_keeps_preset_schedules(command):
    # The preset supplies the schedules. The flags select the small network of `helpers.SMALL`.
    line = (
        "--preset tuned --seeds 3 --keep-state --hidden 16 8 --no-layer-norm --no-dueling "
        "--n-step 1 --buffer-size 700 --batch-size 16 --learning-starts 200 --train-every 4 "
        "--eval-episodes 4"
    )
    flags = line.split()
    assert command("train", *flags, "--total-steps", 2_000, "--out", "run")[0] == 0
    assert command("train", *flags, "--total-steps", 3_000, "--resume", "run")[0] == 0
    config = resume("run").config
    assert (config.total_steps, config.lr_decay_steps) == (3_000, 2_000)


def test_custom_env_gets_generic_preset(config_probe):
    expected = Config.from_preset(env="Catch-bsuite").as_dict() | {"gamma": 0.5}
    tuned, env = Config.from_preset("tuned", gamma=0.5), make_ring(2, limit=9)
    for config in (
        config_probe(lambda: run(tuned, env=env)),
        config_probe(lambda: sweep(tuned, {"seed": [0]}, env=env)),
    ):
        assert config.as_dict() | {"env": "Catch-bsuite"} == expected


def test_c51_support_is_derived_from_gamma_unless_set(config_probe):
    stored = config_probe("train --head c51")
    Path("stored.toml").write_text(format_toml(stored), encoding="utf-8")
    Path("explicit.toml").write_text('head = "c51"\nv_min = 0\nv_max = 100')
    assert config_probe("train --config stored.toml") == stored
    assert config_probe("train --config stored.toml --gamma 0.9").v_max == 10
    assert config_probe(lambda: run(stored, gamma=0.9)).v_max == 10
    assert config_probe("train --config explicit.toml --gamma 0.9").v_max == 100


@pytest.mark.parametrize("lr_end", [1e-5, 0])
@pytest.mark.parametrize("file_flag", ["", "--config stored.toml"])
def test_lr_end_alone_decays_over_whole_run(config_probe, file_flag, lr_end):
    Path("stored.toml").write_text(format_toml(Config()), encoding="utf-8")
    config = config_probe(f"train {file_flag} --lr-end {lr_end} --total-steps 3e4")
    assert (config.lr_end, config.lr_decay_steps) == (lr_end, 30_000)

"""`plan_layout` distributes seeds over accelerators, and rejects runs that exceed the memory."""

import dataclasses

import pytest
from helpers import SMALL, make_test_program

from purejaxdqn import Config, InputError, run
from purejaxdqn.runtime import machine
from purejaxdqn.runtime.layout import Layout, plan_layout


def test_accelerator_takes_as_many_seeds_as_fit(monkeypatch):
    program = make_test_program(Config(seeds=64))
    monkeypatch.setattr(machine, "get_free_device_bytes", lambda: 10**9)
    assert plan_layout(program, True) == Layout(width=64, worker_count=1)
    monkeypatch.setattr(machine, "get_free_device_bytes", lambda: 12 * 10**7)
    assert plan_layout(program, True) == Layout(width=22, worker_count=1, offloads_groups=True)
    monkeypatch.setattr(machine, "get_free_device_bytes", lambda: 10**6)
    with pytest.raises(InputError, match="accelerator"):
        plan_layout(program, True)


@pytest.mark.parametrize(
    ("seed_count", "expected"),
    [
        (3, Layout(width=1, worker_count=1, device_count=3)),
        (64, Layout(width=16, worker_count=1, device_count=4)),
        (65, Layout(width=17, worker_count=1, device_count=4)),
        (
            250,
            Layout(width=21, worker_count=1, device_count=4, offloads_groups=True),
        ),  # three groups
    ],
)
def test_seeds_are_divided_among_accelerators(monkeypatch, seed_count, expected):
    monkeypatch.setattr(machine, "get_free_device_bytes", lambda: 10**8)  # enough for 28 seeds
    monkeypatch.setattr("jax.local_device_count", lambda: 4)
    assert plan_layout(make_test_program(Config(seeds=seed_count)), True) == expected


def test_64_breakout_seeds_fit_in_3_gb(monkeypatch):
    monkeypatch.setattr(machine, "get_free_host_bytes", lambda: 3 * 10**9)
    config = Config.from_preset(env="Breakout-MinAtar", seeds=64, buffer_size=100_000)
    program = make_test_program(config)
    shapes = program.flatten_checkpoint(program.checkpoint_shapes)
    assert shapes["memory.pixels"].shape == (100_000, 2, 50)  # one bit for each pixel
    assert plan_layout(program, True).width == 1


def test_oversized_run_is_rejected_with_memory_estimate(tmp_path):
    config = dataclasses.replace(SMALL, seeds=1_000, buffer_size=10**9)
    with pytest.raises(InputError, match=r"about 44,000\.\d GB.*`buffer_size`"):
        run(config)
    with pytest.raises(InputError, match="GB"):
        run(config, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()

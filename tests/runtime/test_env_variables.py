"""A callback cannot change a variable of which the environment's worker processes have a copy."""

import dataclasses
import functools
import os
import sys
import threading
import time
import types

import gymnasium
import numpy as np
import pytest
from gym_envs import QUICK, Walk
from test_docs import read_recipe, run_code_blocks

from purejaxdqn import InputError, resume, run
from purejaxdqn.envs.factory import make_env
from purejaxdqn.envs.gymnasium.concurrency import MIN_CPU_SECONDS
from purejaxdqn.runtime import machine, scheduler
from purejaxdqn.runtime.env_variables import VariableSnapshot
from purejaxdqn.runtime.value_digests import MAX_BYTES, MAX_OBJECTS, compute_digest

CONFIG = QUICK.replace(seeds=3, hidden=())
LEVEL = 0
TOTALS = {"steps": 0}
ROWS = []
INSTANCES = []
GENERATOR = np.random.default_rng(0)


@dataclasses.dataclass
class Settings:
    bonus: float = 0
    history: list = dataclasses.field(default_factory=list)


@functools.cache
def get_settings():
    return Settings()


def get_level():
    return LEVEL


class Course(Walk):
    penalty = 0
    returns = ()

    def __init__(self, settings=None, weights=(0,)):
        super().__init__()
        self.settings, self.weights, self.offset = settings or Settings(), weights, 0

    def step(self, action):
        obs, reward, *rest = super().step(action)
        TOTALS["steps"] += 1
        reward += get_level() + self.penalty + self.settings.bonus + self.offset + self.weights[0]
        return obs, reward + float(os.environ.get("COURSE_BONUS", 0)), *rest

    def render(self):
        return ROWS


def take_snapshot(source):
    return VariableSnapshot(make_env(source, {}).lifecycle)


def set_level(monkeypatch, level=1):
    monkeypatch.setitem(globals(), "LEVEL", level)


@pytest.fixture(autouse=True)
def two_cores_and_short_slices(monkeypatch):
    monkeypatch.setattr(machine, "get_cpu_count", lambda: 2)
    monkeypatch.setattr(scheduler, "SLICE_SECONDS", 0)


def test_finds_changed_global_class_attribute_and_environment_variable(monkeypatch):
    for change, expected in [
        (lambda: set_level(monkeypatch), f"{__name__}.LEVEL"),
        (lambda: monkeypatch.setattr(Course, "penalty", 1), "Course.penalty"),
        (lambda: monkeypatch.setitem(TOTALS, "level", 1), f"{__name__}.TOTALS"),
        (lambda: monkeypatch.setenv("COURSE_BONUS", "1"), "os.environ['COURSE_BONUS']"),
    ]:
        snapshot = take_snapshot(Course)
        assert snapshot.find_changed_variable() is None
        change()
        assert snapshot.find_changed_variable() == expected


def test_finds_changed_closure_variable():
    scale = 1
    snapshot = take_snapshot(lambda: gymnasium.wrappers.TransformReward(Walk(), lambda x: scale))
    scale = 2
    assert snapshot.find_changed_variable().startswith("scale in the closure of ")


def test_finds_global_that_bound_method_in_list_reads(monkeypatch):
    class Schedule:
        round_level = staticmethod(functools.cache(round))

        def compute_bonus(self):
            return self.round_level(LEVEL)

    hooks = [Schedule().compute_bonus]
    snapshot = take_snapshot(
        lambda: gymnasium.wrappers.TransformReward(Walk(), lambda _: hooks[0]())
    )
    set_level(monkeypatch)
    assert snapshot.find_changed_variable() == f"{__name__}.LEVEL"


def test_finds_changed_argument_of_partial():
    settings, weights = Settings(), np.zeros(MAX_BYTES)
    source = functools.partial(Course, settings, weights=weights)
    snapshot = take_snapshot(source)
    weights += 1
    assert snapshot.find_changed_variable() == "the argument weights of a functools.partial"
    snapshot = take_snapshot(source)
    settings.bonus = 1
    assert snapshot.find_changed_variable() == "Settings.bonus"


def test_finds_changed_instance_of_registered_class(monkeypatch):
    def make_course():
        INSTANCES.append(gymnasium.make("Course-v0"))
        return INSTANCES[-1]

    spec = gymnasium.envs.registration.EnvSpec("Course-v0", f"{__name__}:Course")
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    snapshot = take_snapshot(make_course)
    INSTANCES[-1].unwrapped.offset = 1
    assert snapshot.find_changed_variable() == "Course.offset"
    INSTANCES.clear()


def test_finds_changed_cached_result_and_lazily_imported_variable(monkeypatch):
    module = types.ModuleType("course_settings")
    module.__file__, module.WEIGHTS = __file__, [0]
    monkeypatch.setitem(sys.modules, module.__name__, module)

    def make_course():
        from course_settings import WEIGHTS

        return Course(get_settings(), WEIGHTS)

    snapshot = take_snapshot(make_course)
    module.WEIGHTS[0] = 1
    assert snapshot.find_changed_variable() == "course_settings.WEIGHTS"
    snapshot = take_snapshot(make_course)
    get_settings().bonus += 1
    assert snapshot.find_changed_variable() == "Settings.bonus"


def test_finds_changed_attribute_that_is_read_by_reflection():
    settings = types.SimpleNamespace(weight_a=0)
    snapshot = take_snapshot(lambda: Course(weights=list(vars(settings).values())))
    settings.weight_a = 1
    assert snapshot.find_changed_variable() == "SimpleNamespace.weight_a"


def test_finds_changed_global_of_installed_env(monkeypatch):
    snapshot = take_snapshot(gymnasium.spec("Acrobot-v1"))
    monkeypatch.setattr("gymnasium.envs.classic_control.acrobot.pi", 3)
    assert snapshot.find_changed_variable() == "gymnasium.envs.classic_control.acrobot.pi"


def test_ignores_variables_that_env_does_not_read(monkeypatch):
    class Experiment:
        def __init__(self):
            self.settings, self.rows = Settings(), []

        def make_course(self):
            return Course(self.settings, [0 * GENERATOR.random()])

        def record_row(self, row):
            for rows in (self.rows, self.settings.history, ROWS):
                rows.append(row)

    experiment = Experiment()
    snapshot = take_snapshot(experiment.make_course)
    experiment.record_row(GENERATOR.random())
    monkeypatch.setattr(Course, "returns", (1,))
    monkeypatch.setenv("OTHER_VARIABLE", "1")
    set_level(monkeypatch, LEVEL)
    assert snapshot.find_changed_variable() is None
    experiment.settings.bonus = 1
    assert snapshot.find_changed_variable() == "Settings.bonus"


@pytest.mark.parametrize(
    "item",
    [threading.Lock(), bytes(2 * MAX_BYTES), [Settings() for _ in range(MAX_OBJECTS)]],
    ids=["lock", "bytes", "objects"],
)
def test_digest_of_unpicklable_or_large_value_uses_identity_and_length(item):
    values = [item]
    expected = compute_digest(values, lambda _: False)
    assert compute_digest(values, lambda _: False) == expected
    assert compute_digest([item], lambda _: False) != expected
    values.append(0)
    assert compute_digest(values, lambda _: False) != expected


def test_run_rejects_callback_that_changes_global_and_resumes(monkeypatch, tmp_path):
    def raise_level(metrics):
        set_level(monkeypatch)

    with pytest.raises(InputError, match=r"`callback` changed \S+LEVEL at step 301.*make_trainer"):
        run(CONFIG, env=Course, out=tmp_path, callback=raise_level, progress=False)
    assert any(tmp_path.glob("checkpoints/*"))
    set_level(monkeypatch, 0)

    def record_row(metrics):
        time.sleep(0.05)  # an instance that stepped meanwhile would change `TOTALS`
        ROWS.append(metrics)

    result = resume(tmp_path, env=Course, callback=record_row, progress=False)
    assert result.env_steps == ROWS[-1].step == CONFIG.total_steps
    assert np.nanmax(result.metrics.episode_return) <= 7  # no step had the reward of level 1


def test_run_rejects_stop_when_that_changes_class_with_instance_workers(capsys):
    class Computing(Walk):
        penalty = 0

        def step(self, action):
            end_time = time.thread_time() + MIN_CPU_SECONDS + self.penalty
            while time.thread_time() < end_time:
                pass
            return super().step(action)

    def raise_penalty(metrics):
        Computing.penalty = 1e-6

    with pytest.raises(InputError, match=r"`stop_when` changed Computing\.penalty at step 30\b"):
        run(CONFIG, seeds=1, num_envs=2, log_every=30, env=Computing, stop_when=raise_penalty)
    assert "its instances use 1 more CPU core\n" in capsys.readouterr().err


def test_run_without_workers_allows_change(monkeypatch):
    result = run(CONFIG, seeds=1, env=Course, stop_when=lambda _: set_level(monkeypatch, 100))
    assert result.eval_return[0] > 600


def test_curriculum_recipe_changes_every_seed(capsys):
    run_code_blocks(read_recipe("Changing an environment during training"))
    lines = capsys.readouterr().out.splitlines()
    lengths = np.array([line.strip("[]").split() for line in lines], float)
    np.testing.assert_allclose(lengths[:2], [[5, 5], [8, 8]], atol=0.01)
    assert (lengths[2] > 8).all()

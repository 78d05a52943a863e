"""The adapters for other JAX suites. `python -m benchmarks.validation suites` tests every suite."""

import importlib.util
import re
import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import jumanji
import jumanji.environments
import jumanji.wrappers
import navix
import numpy as np
import pgx
import pytest
import xminigrid
import xminigrid.wrappers
from fast_compilation import jit_unoptimized, make_key
from helpers import assert_same, kill_when

from purejaxdqn import Config, InputError, load_policy, make_train, resume, run
from purejaxdqn.config.parsing import format_toml
from purejaxdqn.envs.factory import make_env
from purejaxdqn.envs.naming import derive_env_name

KEY = make_key(0)
TINY = Config(
    seeds=1,
    hidden=(8,),
    channels=2,
    total_steps=200,
    buffer_size=100,
    learning_starts=50,
    batch_size=4,
    eval_every=0,
    eval_episodes=2,
)
CRAFTAX = "craftax/Craftax-Classic-Symbolic-v1"
needs_craftax = pytest.mark.skipif(
    not importlib.util.find_spec("craftax"), reason="needs pip install --no-deps craftax"
)


def make_player(env):
    """Return a compiled function from the actions of one episode to its stacked transitions."""

    def take_step(episode, action):
        return env.step(KEY, episode, action)

    play = jit_unoptimized(lambda actions: jax.lax.scan(take_step, env.reset(KEY), actions)[1])
    return lambda actions: jax.device_get(play(np.int32(actions)))


def try_each_action(env):
    """Return the stacked transitions of each action as the first of the same episode."""
    take_first_step = jax.vmap(lambda action: env.step(KEY, env.reset(KEY), action)[1])
    return jit_unoptimized(take_first_step)(np.arange(env.spec.num_actions))


def list_ends(transitions):
    """Return "terminated", "truncated" or None for each step."""
    flags = zip(transitions.terminated, transitions.truncated, strict=True)
    return ["terminated" if first else "truncated" if second else None for first, second in flags]


def test_pgx_transitions_equal_those_of_the_game():
    game = pgx.make("2048")
    transitions = make_player(make_env(game, {"max_steps_in_episode": 1}))([0])
    first = jit_unoptimized(game.init)(KEY)
    second = jit_unoptimized(game.step)(first, 0, KEY)
    assert_same(transitions.mask[0], first.legal_action_mask)
    assert_same(transitions.next_mask[0], second.legal_action_mask)
    assert_same(transitions.next_obs[0], second.observation)
    assert list_ends(transitions) == ["truncated"]


def test_jumanji_observed_time_limit_terminates():
    transitions = try_each_action(make_env("jumanji/Snake-v1", {"time_limit": 1}))
    assert list_ends(transitions) == ["terminated"] * 4
    assert_same(transitions.mask, transitions.obs["action_mask"])


class BlindSnake(jumanji.environments.Snake):
    """Snake without the step count or the mask in its observation."""

    def reset(self, key):
        state, timestep = super().reset(key)
        return state, timestep.replace(observation=timestep.observation.grid)

    def step(self, state, action):
        state, timestep = super().step(state, action)
        return state, timestep.replace(observation=timestep.observation.grid)


def test_jumanji_unobserved_time_limit_truncates_unless_the_step_is_terminal():
    snake = BlindSnake(num_rows=2, num_cols=2, time_limit=1)
    env = make_env(jumanji.wrappers.MultiToSingleWrapper(snake), {})
    transitions = try_each_action(env)
    is_legal = jit_unoptimized(snake.reset)(KEY)[0].action_mask
    assert list_ends(transitions) == ["truncated" if x else "terminated" for x in is_legal]
    assert snake.time_limit == 1


def test_jumanji_joint_action_matches_its_mask_and_returns_extras():
    game = jumanji.make("Minesweeper-v0")
    env = make_env(game, {})
    transitions = make_player(env)([23])
    assert env.spec.actions.to_env_action(23).tolist() == [2, 3]
    assert np.flatnonzero(~transitions.next_mask[0]).tolist() == [23]
    puzzle = make_env("jumanji/Game2048-v1", {}, info_names=("highest_tile",))
    assert puzzle.spec.transition_shapes.info.shape == (1,)


@pytest.mark.parametrize(
    ("env_id", "forward", "right"),
    [("navix/Navix-Empty-5x5-v0", 2, 1), ("xminigrid/MiniGrid-Empty-5x5", 0, 1)],
)
def test_goal_at_the_time_limit_terminates_and_the_limit_alone_truncates(env_id, forward, right):
    env = make_env(env_id, {"max_steps": 5})
    play = make_player(env)
    at_goal = play([forward, forward, right, forward, forward])
    assert list_ends(at_goal) == [None] * 4 + ["terminated"]
    assert at_goal.reward[-1] > 0
    at_limit = play([forward, forward, right, forward, right])
    assert list_ends(at_limit) == [None] * 4 + ["truncated"]
    assert (at_limit.next_obs[-1] != at_limit.obs[0]).any()
    assert env.render_episode(jit_unoptimized(env.reset)(KEY)).shape[2] == 3


@needs_craftax
def test_craftax_time_limit_truncates_and_death_terminates():
    from craftax.craftax_env import make_craftax_env_from_name

    game = make_craftax_env_from_name(CRAFTAX.partition("/")[2], True)
    env = make_env(game, {"max_timesteps": 1}, info_names=("score",))
    # A world of zeros spares the compilation of the generator.
    episode = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(env.reset, KEY))

    def get_flags(health):
        state = episode.env_state.replace(player_health=health)
        _, transition = env.step(KEY, episode._replace(env_state=state), jnp.int32(0))
        return transition.terminated, transition.truncated

    step = jit_unoptimized(get_flags)
    assert (step(np.int32(9)), step(np.int32(0))) == ((False, True), (True, False))


def test_reset_runs_only_after_an_episode_ends():
    resets = []

    class RecordingSnake(jumanji.environments.Snake):
        def reset(self, key):
            jax.debug.callback(lambda: resets.append(None))
            return super().reset(key)

    env = make_env(RecordingSnake(), {})
    episode, transition = jit_unoptimized(lambda: env.step(KEY, env.reset(KEY), jnp.int32(0)))()

    @jit_unoptimized
    @jax.vmap
    def get_length(is_done):
        ended = transition._replace(terminated=is_done)
        return env.auto_reset(episode, episode, ended, env.precompute_reset(KEY)).length

    resets.clear()
    assert (get_length(np.array([False, False])).tolist(), resets) == ([1, 1], [])
    assert get_length(np.array([False, True])).tolist() == [1, 0]
    assert resets


@pytest.mark.parametrize(
    "env_id",
    [
        *(
            "pgx/2048",
            "jumanji/Snake-v1",
            "navix/Navix-Empty-5x5-v0",
            "xminigrid/MiniGrid-Empty-5x5",
        ),
    ],
)
def test_training_has_no_host_callback(env_id):
    assert "callback" not in str(jax.make_jaxpr(make_train(TINY.replace(env=env_id)))(KEY))


def test_killed_run_resumes_bitwise_and_opens_without_the_suite(tmp_path):
    size = {"num_rows": 3, "num_cols": 3}
    config = TINY.replace(env="jumanji/Snake-v1", env_params=size, total_steps=40_000)
    expected, directory = run(config, progress=False), tmp_path / "run"
    (tmp_path / "config.toml").write_text(format_toml(config))
    flags = "--preset", "lesson", "--config", tmp_path / "config.toml", "--checkpoint-seconds", 0.1
    kill_when((directory / "checkpoints/1").exists, signal.SIGKILL, *flags, "--out", directory)
    assert not (directory / "summary.json").exists()
    resumed = resume(directory, checkpoint_seconds=60, progress=False)
    assert_same(resumed.params, expected.params)

    obs = jumanji.make("Snake-v1", **size).observation_spec.generate_value()  # a named tuple
    policy = load_policy(resumed)
    assert [policy(obs._replace(action_mask=mask)) for mask in np.eye(4)] == [0, 1, 2, 3]

    script = (
        "import sys; sys.modules['jumanji'] = None\n"  # as if it were not installed
        "from purejaxdqn import Config, compare, load_run\n"
        f"assert load_run({str(directory)!r}).config.env == 'jumanji/Snake-v1'\n"
        f"compare([{str(directory)!r}])\n"
        "Config(env='navix/Navix-Empty-5x5-v0'), Config(env='Taxi-v4')\n"
        "assert not {'pgx', 'craftax', 'navix', 'xminigrid'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_missing_suite_gets_install_hint(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"`env` pgx/2048 needs pgx; .* pip install pgx"):
        Config(env="pgx/2048")


def wrap_in_auto_reset():
    env, params = xminigrid.make("MiniGrid-Empty-5x5")
    return xminigrid.wrappers.GymAutoResetWrapper(env), params


@pytest.mark.parametrize(
    ("source", "params", "message"),
    [
        ("pgx/2049", {}, "did you mean pgx/2048?"),
        ("pgx/pong", {}, "write one of 2048, "),
        ("navix/Empty-5x5-v0", {}, "did you mean navix/Navix-Empty-5x5-v0?"),
        ("jumanji/snake", {}, "did you mean jumanji/Snake-v1?"),
        ("pgx/tic_tac_toe", {}, "has 2 players"),
        ("pgx/minatar-breakout", {"sticky": 0}, "takes sticky_action_prob, use_minimal_action_set"),
        ("pgx/minatar-breakout", {"sticky_action_prob": 2}, "from 0 to 1"),
        (lambda: pgx.make("2048"), {"size": 3}, "pass the value to its constructor"),
        ("jumanji/Snake-v1", {"num_rows": 0}, "num_rows must be from 1 to"),
        ("jumanji/Snake-v1", {"max_steps_in_episode": 5_000}, "set time_limit instead"),
        ("jumanji/SearchAndRescue-v0", {}, "must be a DiscreteArray"),
        ("jumanji/LevelBasedForaging-v0", {}, "MultiToSingleWrapper"),
        (lambda: jumanji.wrappers.AutoResetWrapper(BlindSnake()), {}, "without AutoResetWrapper"),
        pytest.param(CRAFTAX, {"max_timestep": 5}, "mean max_timesteps?", marks=needs_craftax),
        ("navix/Navix-Empty-5x5-v0", {"observation_fn": "pixels"}, "one of symbolic, "),
        ("navix/Navix-Empty-5x5-v0", {"max_steps": 0}, "max_steps must be from 1 to"),
        ("xminigrid/XLand-MiniGrid-R1-9x9", {}, "without a ruleset"),
        (lambda: wrap_in_auto_reset()[0], {}, "pass the (env, params) tuple"),
        (wrap_in_auto_reset, {}, "without GymAutoResetWrapper"),
    ],
)
def test_invalid_source_is_rejected(source, params, message):
    with pytest.raises(InputError, match=re.escape(message)):
        make_env(source if isinstance(source, str) else source(), params)


def test_object_name_depends_only_on_parameters():
    generators = jumanji.environments.routing.maze.generator

    def list_names():
        sources = [
            pgx.make("2048"),
            jumanji.make("Maze-v0"),
            jumanji.make("Maze-v0", generator=generators.ToyGenerator()),
            navix.make("Navix-Empty-5x5-v0"),
            navix.make("Navix-Empty-Random-5x5-v0"),
            navix.make("Navix-Empty-5x5-v0", observation_fn=navix.observations.categorical),
            xminigrid.make("MiniGrid-Empty-5x5"),
            xminigrid.make("MiniGrid-Empty-6x6"),
        ]
        return [derive_env_name(source) for source in sources]

    names = list_names()
    assert names == list_names()
    assert len(set(names)) == len(names)
    assert names[0] == "Play2048#6249a5bb"  # stored runs depend on it


def test_function_that_returns_suite_environment_is_rejected():
    with pytest.raises(InputError, match="Play2048, a JAX environment; pass that object"):
        make_env(lambda: pgx.make("2048"), {})

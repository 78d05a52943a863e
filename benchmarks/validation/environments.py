"""Compare the MinAtar and bsuite ports with the originals, on more steps than the tests take.

Needs the `test` extra and `pip install bsuite`.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import minatar
import numpy as np
from bsuite.environments import catch, deep_sea, discounting_chain, memory_chain, umbrella_chain
from scipy import stats

from benchmarks.harness import REPOSITORY

sys.path += [str(REPOSITORY / "tests"), str(REPOSITORY / "tests" / "envs")]
from test_builtin import get_stepper
from test_minatar import GAMES, LEFT, NOOP, RIGHT, UP, compare_steps, get_game_stepper

type Policy = Callable[[np.ndarray, np.random.Generator], int]

MINATAR_STEP_COUNT = 5_000  # compared one by one, from each initial state
BSUITE_EPISODE_COUNT = 200
MIN_P_VALUE = 1e-3


def track_ball(obs: np.ndarray, rng: np.random.Generator) -> int:
    """Return the action that moves Breakout's paddle toward the ball's next column in `obs`."""
    paddle, ball, previous_ball = (int(obs[..., channel].argmax() % 10) for channel in range(3))
    next_ball = np.clip(2 * ball - previous_ball, 0, 9)
    if next_ball == paddle:
        return NOOP
    return LEFT if next_ball < paddle else RIGHT


def sample_action(obs: np.ndarray, rng: np.random.Generator) -> int:
    """Return one of MinAtar's six actions, sampled uniformly from `rng`."""
    return int(rng.integers(6))


# For each game, a policy and the number of episodes that it plays.
MINATAR_POLICIES: dict[str, tuple[Policy, int]] = {
    "Asterix": (sample_action, 1000),
    "Breakout": (track_ball, 1000),
    "Freeway": (lambda obs, rng: UP if rng.random() < 0.7 else NOOP, 20),
    "Seaquest": (sample_action, 300),
    "SpaceInvaders": (sample_action, 1000),
}


def sample_seed(rng: np.random.Generator) -> int:
    """Return a seed for an environment, from `rng`."""
    return int(rng.integers(2**31))


def play_port(game: str, policy: Policy, rng: np.random.Generator) -> tuple[float, int]:
    """Play one episode of the JAX port of `game` with `policy`; return its return and length."""
    env = get_game_stepper(game)
    obs, state = env.reset(sample_seed(rng))
    episode_return, terminated = 0.0, False
    while not terminated:
        obs, state, reward, terminated = env.step(
            sample_seed(rng), state, policy(obs, rng), env.params.sticky_action_prob
        )
        episode_return += reward
    return episode_return, int(state.time)


def play_original(game: str, policy: Policy, rng: np.random.Generator) -> tuple[float, int]:
    """Play one episode of the original `game` with `policy`; return its return and length."""
    env = minatar.Environment(GAMES[game].reference_name)
    env.seed(sample_seed(rng))
    env.reset()
    episode_return, length, terminated = 0.0, 0, False
    while not terminated:
        reward, terminated = env.act(policy(env.state(), rng))
        episode_return += reward
        length += 1
    return episode_return, length


def compare_minatar(game: str) -> None:
    """Assert that the port of `game` has the original's transitions and mean return."""
    late_game_overrides = GAMES[game].late_fields
    initial_states = [{}, late_game_overrides, {}, late_game_overrides]
    for seed, overrides in enumerate(initial_states):
        compare_steps(
            game, get_game_stepper(game).make_state(seed, **overrides), MINATAR_STEP_COUNT, seed
        )
    print(f"{game}: {len(initial_states) * MINATAR_STEP_COUNT:,} steps agree", flush=True)

    policy, episode_count = MINATAR_POLICIES[game]
    rng, samples = np.random.default_rng(0), []
    for label, play in [("port", play_port), ("original", play_original)]:
        returns, lengths = np.transpose([play(game, policy, rng) for _ in range(episode_count)])
        print(
            f"  {label:8} return {returns.mean():.2f} ± {1.96 * stats.sem(returns):.2f}, "
            f"length {lengths.mean():.1f} ± {1.96 * stats.sem(lengths):.1f}, "
            f"over {episode_count:,} episodes",
            flush=True,
        )
        samples.append(returns)
    assert stats.ttest_ind(*samples).pvalue > MIN_P_VALUE


class BsuiteCase(NamedTuple):
    """An original bsuite environment, and how to make the port match it."""

    original: Any
    env_params: dict[str, int]  # of the port
    random_fields: list[str]  # of the port's state, which a reset samples


BSUITE_CASES = {
    "Catch": BsuiteCase(catch.Catch(), {}, ["ball_x"]),
    "DeepSea": BsuiteCase(deep_sea.DeepSea(4), {"size": 4}, ["action_mapping"]),
    "DiscountingChain": BsuiteCase(discounting_chain.DiscountingChain(3), {"mapping_seed": 3}, []),
    "MemoryChain": BsuiteCase(
        memory_chain.MemoryChain(5, 3), {"num_bits": 3}, ["context", "query"]
    ),
    "UmbrellaChain": BsuiteCase(
        umbrella_chain.UmbrellaChain(10), {}, ["need_umbrella", "has_umbrella"]
    ),
}


def compare_bsuite(name: str) -> None:
    """Assert that the port of `name` has the original's transitions under a random policy."""
    original, env_params, random_fields = BSUITE_CASES[name]
    port, rng = get_stepper(f"{name}-bsuite", **env_params), np.random.default_rng(0)
    for seed in range(BSUITE_EPISODE_COUNT):
        original.reset()
        _, state = port.reset(seed)
        for field in random_fields:  # bsuite has no public way to set its state
            setattr(original, f"_{field}", getattr(state, field))
        terminated = False
        while not terminated:
            action = int(rng.integers(port.env.num_actions))
            expected = original.step(action)
            obs, state, reward, terminated, _ = port.step(sample_seed(rng), state, action)
            assert np.allclose(obs.ravel(), expected.observation.ravel(), atol=1e-6)
            assert terminated == expected.last()
            if name == "UmbrellaChain" and not terminated:
                assert abs(reward) == 1  # its sign is random
            else:
                assert np.isclose(reward, expected.reward)
    print(f"{name}: {BSUITE_EPISODE_COUNT} episodes agree", flush=True)


def main() -> None:
    for name in BSUITE_CASES:
        compare_bsuite(name)
    for game in GAMES:
        compare_minatar(game)

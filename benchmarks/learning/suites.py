"""Score the general `tuned` preset on Pgx's 2048 and on an empty room, against a random policy."""

import argparse
from typing import Any

import numpy as np

from benchmarks.harness import format_markdown_row
from purejaxdqn import Config, evaluate, run
from purejaxdqn.envs.factory import make_env

# In the room, the start and the goal are random, and the return is 1 at the goal and otherwise 0.
ENV_IDS = "pgx/2048", "navix/Navix-Empty-Random-6x6-v0"
SEED_COUNT = 4
EPISODE_COUNT = 200


def score_random_policy(env_id: str) -> float:
    """Return the mean return of uniformly random legal actions on `env_id`."""
    rng, action_count = np.random.default_rng(0), make_env(env_id, {}).spec.num_actions

    def select_action(obs: Any, action_mask: Any = None) -> int:
        return int(rng.choice(action_count if action_mask is None else np.flatnonzero(action_mask)))

    return float(
        evaluate(select_action, env_id, episodes=EPISODE_COUNT, seeds=SEED_COUNT).eval_return.mean()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=ENV_IDS, metavar="ID")
    parser.add_argument("--seed", type=int, default=0, help="the base seed")
    arguments = parser.parse_args()
    print(format_markdown_row(["Environment", "Random policy", "Each seed", "Training"]))
    for env_id in arguments.only:
        config = Config.from_preset("tuned", env=env_id, seeds=SEED_COUNT, seed=arguments.seed)
        result = run(config, progress=False)
        returns = evaluate(result, episodes=EPISODE_COUNT).eval_return
        cells = f"{score_random_policy(env_id):.4g}", ", ".join(f"{x:.4g}" for x in returns)
        print(format_markdown_row([env_id, *cells, f"{result.timing.train_s:.0f} s"]), flush=True)

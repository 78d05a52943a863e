"""Score `offline` and behaviour cloning on 100,000 transitions of a weak CartPole policy.

The preset was tuned on other datasets and other base seeds. Each `medium` is another DQN after
4,000 steps, with a small ε. `noisy` is a fully trained DQN, whose ε lowers its return; its most
frequent action is optimal, so cloning suffices there.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from benchmarks.harness import format_markdown_row
from purejaxdqn import Config, Policy, evaluate, load_policy, record, run

ENV_ID = "CartPole-v1"
TARGET_RETURN = 200
MEDIUM_POLICY_COUNT = 3
SEED_COUNT = 16


def clone_behavior(online: Any, target: Any, batch: Any) -> jax.Array:
    """Return the cross-entropy of the logged actions, with the network's outputs as logits."""
    return optax.softmax_cross_entropy_with_integer_labels(online(batch.obs), batch.action)


def list_behaviors(name: str, seed: int) -> list[tuple[Policy, tuple[float, ...]]]:
    """Train agents with the base `seed`. Return those for dataset `name`, with candidates for ε."""
    config = Config.from_preset("tuned", seeds=8, seed=seed, eval_every=0)
    if name == "noisy":
        return [(load_policy(run(config, progress=False)), (0.4, 0.45, 0.5, 0.55, 0.6))]
    result = run(config, seeds=128, total_steps=4_000, progress=False)
    errors = abs(evaluate(result).eval_return - 1.1 * TARGET_RETURN)  # exploration lowers it
    indices = np.argsort(errors)[:MEDIUM_POLICY_COUNT]
    return [(load_policy(result, int(index)), (0.02, 0.05, 0.1, 0.2)) for index in indices]


def score_dataset(
    name: str, policy: Policy, epsilons: tuple[float, ...], seed: int, directory: Path
) -> None:
    """Train both methods on the logs of `policy` whose return is nearest the target, and print."""
    datasets = {
        epsilon: record(policy, directory / f"{epsilon}.npz", epsilon=epsilon, seed=seed + 1)
        for epsilon in epsilons
    }
    epsilon = min(datasets, key=lambda x: abs(datasets[x].returns.mean() - TARGET_RETURN))
    dataset = datasets[epsilon]
    config = Config.from_preset(
        "offline", env=ENV_ID, dataset=dataset, seeds=SEED_COUNT, seed=seed, eval_every=0
    )
    methods = {"offline": {}, "behaviour cloning": {"loss": clone_behavior, "cql_alpha": 0}}
    for method, overrides in methods.items():
        result = run(config, progress=False, **overrides)
        returns = evaluate(result).eval_return
        cells = [f"{name}, ε {epsilon:g}", f"{dataset.returns.mean():.0f}", method]
        cells += [f"{np.median(returns):.0f}", f"{returns.min():.0f} to {returns.max():.0f}"]
        print(format_markdown_row([*cells, f"{result.timing.train_s:.0f} s"]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = ["medium", "noisy"]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--seed", type=int, default=1, help="the base seed")
    arguments = parser.parse_args()
    print(format_markdown_row(["Dataset", "Its return", "Method", "Median", "Range", "Training"]))
    for name in arguments.only:
        for policy, epsilons in list_behaviors(name, arguments.seed):
            with tempfile.TemporaryDirectory() as directory:
                score_dataset(name, policy, epsilons, arguments.seed, Path(directory))

"""Time and score the `tuned` preset on MinAtar's five games and on Pong, with base seed 0."""

import argparse
import contextlib
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import extract_package, run_child, time_training
from benchmarks.learning.presets import compute_late_training_return

MINATAR_GAMES = ("Asterix", "Breakout", "Freeway", "Seaquest", "SpaceInvaders")
FLAGS_BY_GAME = {
    **{game: f"--env {game}-MinAtar --seeds 4" for game in MINATAR_GAMES},
    "Pong": "--env ALE/Pong-v5",
}


def evaluate_run(run_directory: Path, *flags: str) -> str:
    """Run `purejaxdqn evaluate` with `flags` on `run_directory`, and format its returns."""
    command = [sys.executable, "-m", "purejaxdqn", "evaluate", run_directory, "--json", *flags]
    stdout, _ = run_child(command)
    scores = json.loads(stdout)
    mean = "{value:.1f} ({low:.1f} to {high:.1f})".format(**scores["mean"])
    return f"{mean}; by seed {', '.join(f'{value:.1f}' for value in scores['eval_return'])}"


def score_game(game: str, run_directory: Path, baseline_commit: str | None) -> None:
    """Train on `game` in `run_directory`, and print the time and the returns on new episodes.

    A MinAtar game is also timed at `baseline_commit`, unless that is None.
    """
    flags = FLAGS_BY_GAME[game]
    timing = time_training(flags.split(), run_directory)
    print(f"{flags}: {timing['whole_s']:.0f} s, peak {timing['peak_gb']:.2f} GB")
    print(f"  training return in the last tenth: {compute_late_training_return(run_directory):.1f}")
    if game not in MINATAR_GAMES:
        print("  greedy:", evaluate_run(run_directory, "--episodes=20"))
        return
    print("  greedy:", evaluate_run(run_directory, "--episodes=100"))
    print("  in the minatar package:", evaluate_run(run_directory, "--episodes=25", "--gymnasium"))
    if baseline_commit:
        with extract_package(baseline_commit) as package_root, contextlib.chdir(package_root):
            seconds = time_training(flags.split(), package_root / "run")["whole_s"]
        ratio = timing["whole_s"] / seconds
        print(f"  at {baseline_commit}: {seconds:.0f} s; this checkout took {ratio:.2f}× that")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=FLAGS_BY_GAME, default=FLAGS_BY_GAME)
    parser.add_argument("--against", metavar="COMMIT", help="time its MinAtar preset too")
    parser.add_argument("--out", type=Path, help="keep the runs in this directory")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        for game in arguments.only:
            score_game(game, Path(arguments.out or temporary, game), arguments.against)
            sys.stdout.flush()

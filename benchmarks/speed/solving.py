"""Time the command that solves CartPole with 64 seeds, with a cold and a warm compilation cache."""

import tempfile
from pathlib import Path

from benchmarks.harness import time_command
from purejaxdqn import Config


def main() -> None:
    config = Config.from_preset("tuned", seeds=64)
    with tempfile.TemporaryDirectory() as directory:
        for label in ("tuned, cold", "tuned, warm"):
            timing = time_command(config, cache_directory=Path(directory))
            print(
                f"{label:18}{timing['whole_s']:6.1f} s: compile {timing['compile_s']:.1f}, "
                f"train {timing['train_s']:.1f}; solved {timing['solved']}; "
                f"peak {timing['peak_gb']:.2f} GB"
            )

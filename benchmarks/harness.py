"""What the benchmarks share: dispatch by name, timed child processes and virtual environments."""

import ast
import contextlib
import importlib
import io
import json
import math
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import time
import venv
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from purejaxdqn import Config
from purejaxdqn.config.parsing import format_toml

REPOSITORY = Path(__file__).resolve().parents[1]
BENCHMARKS = REPOSITORY / "benchmarks"
CHILD_SCRIPTS = BENCHMARKS / "children"
CACHE_DIRECTORY = BENCHMARKS / ".envs"  # virtual environments and datasets, which Git ignores

type Measurements = dict[str, Any]  # JSON values by name; a name that ends in `_s` is in seconds


def run_benchmark(package: str, names: Sequence[str]) -> None:
    """Call `main` of the module of `package` that `sys.argv[1]` names, or else list `names`."""
    if len(sys.argv) > 1 and sys.argv[1] in names:
        name = sys.argv.pop(1)
        sys.argv[0] = f"python -m {package} {name}"
        importlib.import_module(f"{package}.{name}").main()
        return
    print(f"usage: python -m {package} NAME [FLAG ...]\n")
    for name in names:
        # Parse the module, because importing it may need optional packages.
        source = REPOSITORY.joinpath(*package.split("."), f"{name}.py").read_text("utf-8")
        summary = (ast.get_docstring(ast.parse(source)) or "").partition("\n")[0]
        print(f"  {name:14}{summary}")
    sys.exit(0 if sys.argv[1:] in ([], ["-h"], ["--help"]) else 2)


def make_virtualenv(name: str, *requirements: str) -> Path:
    """Install `requirements` in the reusable virtual environment `name`, and return its Python."""
    directory = CACHE_DIRECTORY / f"{name}-python3.{sys.version_info.minor}"
    python = directory / "bin" / "python"
    if not python.exists():
        venv.create(directory, with_pip=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True)
    return python


def record_random_dataset(env: str) -> Path:
    """Return a reusable file of 100,000 transitions of random actions in the built-in `env`."""
    path = CACHE_DIRECTORY / f"{env}-random.npz"
    if not path.exists():
        CACHE_DIRECTORY.mkdir(exist_ok=True)
        flags = ["--env", env, "--steps", "100000", "--out", path]
        run_child([sys.executable, "-m", "purejaxdqn", "record", "random", *flags])
    return path


@contextlib.contextmanager
def extract_package(commit: str) -> Iterator[Path]:
    """Yield a temporary directory that has the package as of `commit`.

    `python -m purejaxdqn` imports that package if the directory is its working directory.
    """
    with tempfile.TemporaryDirectory() as directory:
        archive = subprocess.check_output(["git", "archive", commit, "purejaxdqn"], cwd=REPOSITORY)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(directory, filter="data")
        yield Path(directory)


def read_python_blocks(marker: str) -> list[str]:
    """Return the Python blocks of a page under docs/, from the first one that contains `marker`.

    Raises:
        LookupError: if no block of any page contains `marker`.
    """
    for page in sorted(REPOSITORY.glob("docs/*.md")):
        blocks = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
        for index, block in enumerate(blocks):
            if marker in block:
                return blocks[index:]
    raise LookupError(f"no Python block under docs/ contains {marker!r}")


def load_documented_loss() -> Any:
    """Return the docs' example of a custom loss, which is Munchausen's."""
    namespace: dict[str, Any] = {}
    exec(read_python_blocks("def munchausen(")[0], namespace)
    return namespace["munchausen"]


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a Markdown table of `header` and `rows`."""
    return "\n".join(map(format_markdown_row, [header, ["---"] * len(header), *rows]))


def format_markdown_row(cells: Iterable[object]) -> str:
    """Return `cells` as one row of a Markdown table."""
    return f"| {' | '.join(map(str, cells))} |"


def make_train_command(*flags: object) -> list[str]:
    """Return the command line that trains with `flags`."""
    return [sys.executable, "-m", "purejaxdqn.train", *map(str, flags)]


def run_child(command: list[Any], **env_variables: str) -> tuple[str, float]:
    """Run `command` with extra `env_variables`, and exit if it fails.

    Returns:
        Its stdout, and its peak resident memory in GB.
    """
    environment = os.environ | env_variables
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as child:
        assert child.stdout is not None
        stdout = child.stdout.read()
        _, wait_status, usage = os.wait4(child.pid, 0)
    if wait_status:
        sys.exit(f"{command} failed with status {os.waitstatus_to_exitcode(wait_status)}")
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return stdout, usage.ru_maxrss * bytes_per_unit / 1e9


def measure_machine() -> Measurements:
    """Return a description of the machine, with JAX's `backend` and its `peak_flops`."""
    stdout, _ = run_child([sys.executable, CHILD_SCRIPTS / "peak_flops.py"])
    return json.loads(stdout)


def read_summary(run_directory: Path) -> dict[str, Any]:
    """Return the contents of summary.json in `run_directory`."""
    return json.loads((run_directory / "summary.json").read_text())


def time_training(
    flags: list[Any], run_directory: Path, cache_directory: Path | None = None
) -> Measurements:
    """Time the train command from its start to its exit.

    Args:
        flags: the command's flags, without `--out`.
        run_directory: where the command writes the run.
        cache_directory: JAX's compilation cache. The default is an empty one.

    Returns:
        The run's counts, returns and timing, the process's `whole_s`, and its `peak_gb`.
    """
    with tempfile.TemporaryDirectory() as empty_directory:
        start_time = time.perf_counter()
        _, peak_gb = run_child(
            make_train_command(*flags, "--out", run_directory),
            JAX_COMPILATION_CACHE_DIR=str(cache_directory or empty_directory),
            JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0.1",
        )
        seconds = time.perf_counter() - start_time
    summary = read_summary(run_directory)
    returns = [math.nan if value is None else value for value in summary["eval_return"]]
    return {
        **{name: summary[name] for name in ("env_steps", "updates", "solved")},
        "mean_return": float(np.mean(returns)),
        "return_std": float(np.std(returns)),
        **summary["timing"],
        "whole_s": seconds,
        "peak_gb": peak_gb,
    }


def time_command(config: Config, *flags: str, cache_directory: Path | None = None) -> Measurements:
    """Call `time_training` with `config` and `flags`, in a temporary run directory."""
    with tempfile.TemporaryDirectory() as directory:
        config_path, run_directory = Path(directory, "config.toml"), Path(directory, "run")
        config_path.write_text(format_toml(config))
        return time_training(["--config", config_path, *flags], run_directory, cache_directory)


def time_script(
    python: Path | str, script: str, config: Config, *arguments: str, **env_variables: str
) -> Measurements:
    """Time a script in children/ from its start to its exit.

    Args:
        python: the interpreter that runs it.
        script: its file name.
        config: its first argument, as JSON.
        arguments: its other arguments.
        env_variables: added to its environment.

    Returns:
        The JSON that it prints on its last line, the process's `whole_s`, and its `peak_gb`.
    """
    command = [python, "-W", "ignore", CHILD_SCRIPTS / script, json.dumps(config.as_dict())]
    start_time = time.perf_counter()
    stdout, peak_gb = run_child([*command, *arguments], **env_variables)
    seconds = time.perf_counter() - start_time
    return json.loads(stdout.splitlines()[-1]) | {"whole_s": seconds, "peak_gb": peak_gb}


def require_equal_work(name: str, timings: Iterable[Measurements]) -> None:
    """Exit unless all `timings` of the comparison `name` count the same steps and updates."""
    counts = {(timing["env_steps"], timing["updates"]) for timing in timings}
    if len(counts) > 1:
        sys.exit(f"the trainers of {name!r} did unequal work: (steps, updates) were {counts}")

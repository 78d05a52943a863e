import os
import shutil

# Compilation takes most of the suite's time, and these flags halve it. JAX reads them on import.
os.environ["XLA_FLAGS"] = (
    "--xla_backend_optimization_level=1 "
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters"
)
# On a GPU, the test workers and their child processes share its memory.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import jax
import pytest
from helpers import SMALL
from hypothesis import settings

from purejaxdqn import run
from purejaxdqn.cli.main import main

if jax.default_backend() == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """Share one compilation cache between the test workers and their child processes."""
    base = tmp_path_factory.getbasetemp()
    default = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compiled"
    cache = os.environ.get("JAX_COMPILATION_CACHE_DIR", str(default))
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_COMPILATION_CACHE_DIR", cache)
        patch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
        yield


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """The result of a small run with a checkpoint. Tests must not modify its directory."""
    out = tmp_path_factory.mktemp("finished")
    return run(SMALL, out=out, keep_state=True, progress=False)


@pytest.fixture
def run_copy(finished, tmp_path):
    return shutil.copytree(finished.folder, tmp_path / "copy")


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """A function that runs the command in an empty directory: (status, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as error:  # after --help
            status = error.code
        return status, *capsys.readouterr()

    return run_command

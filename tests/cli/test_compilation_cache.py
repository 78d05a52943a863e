"""The command's default directory for JAX's persistent compilation cache."""

import os
import subprocess
import sys

import pytest

from purejaxdqn.cli.main import enable_compilation_cache

CACHE_VARIABLE = "JAX_COMPILATION_CACHE_DIR"
PRINT_CACHE_CONFIG = """
from jax import config
print(config.jax_compilation_cache_dir, config.jax_compilation_cache_max_size)
"""


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """The default directory, moved under `tmp_path`, in an environment that configures no cache."""
    monkeypatch.setattr("platformdirs.user_cache_path", lambda *_, **__: tmp_path / "cache")
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.delenv(CACHE_VARIABLE)
    return tmp_path / "cache" / "programs"


def test_jax_receives_directory_and_size_limit(cache_directory):
    enable_compilation_cache()
    arguments = [sys.executable, "-c", PRINT_CACHE_CONFIG]
    output = subprocess.check_output(arguments, env=os.environ, text=True)
    assert output == f"{cache_directory} {2**29}\n"


def test_configured_directory_takes_precedence(cache_directory, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, "configured")
    enable_compilation_cache()
    assert os.environ[CACHE_VARIABLE] == "configured"
    assert not cache_directory.exists()


def test_cache_stays_disabled_if_mkdir_fails(cache_directory):
    cache_directory.parent.write_text("a file where the parent directory should be")
    enable_compilation_cache()
    assert CACHE_VARIABLE not in os.environ

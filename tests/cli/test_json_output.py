"""With --json, stdout holds one JSON document, whatever the environment prints."""

import json
import os
import subprocess
import sys

import pytest

from purejaxdqn.cli.main import main

ENV_MODULE = """
import atexit, ctypes, os, sys
import gymnasium

print("from import")
if os.environ.get("PRINT_AT_EXIT"):
    atexit.register(print, "from atexit")
    atexit.register(os.write, 1, b"from atexit descriptor")

class PrintingEnv(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        print("from print")
        print("from original stream", file=sys.__stdout__)
        os.write(1, b"from descriptor")
        ctypes.CDLL(None).printf(b"from printf")
        os.system("echo from child")
        return 0, {}

    def step(self, action):
        return 0, 7.0, True, False, {}
"""
OUTPUT_SOURCES = ["print", "original stream", "descriptor", "printf", "child"]
ENV_FLAGS = ["--env", "printing_env:PrintingEnv"]


@pytest.mark.skipif(os.name != "posix", reason="calls the C library")
def test_evaluate_json_redirects_environment_output(tmp_path, monkeypatch, capfd):
    (tmp_path / "printing_env.py").write_text(ENV_MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    flags = "--preset lesson --seeds 1 --total-steps 30 --learning-starts 10 --eval-episodes 1"
    assert main(["train", *flags.split(), "--hidden", "4", "--out", "run", *ENV_FLAGS]) == 0
    arguments = ["evaluate", "run", "--episodes", "1", "--json", *ENV_FLAGS]

    process = subprocess.run(
        [sys.executable, "-m", "purejaxdqn", *arguments],
        env=os.environ | {"PRINT_AT_EXIT": "1"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert json.loads(process.stdout)["eval_return"] == [7]
    for source in [*OUTPUT_SOURCES, "import", "atexit", "atexit descriptor"]:
        assert f"from {source}" in process.stderr

    # Called as a function, the command restores stdout.
    capfd.readouterr()
    assert main(arguments) == 0
    assert json.loads(capfd.readouterr().out)["eval_return"] == [7]
    print("stream", flush=True)
    os.write(1, b"descriptor")
    assert capfd.readouterr().out == "stream\ndescriptor"

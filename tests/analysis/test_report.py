"""`report`: its files, its commands and the validation of its output paths."""

import base64
import dataclasses
import html
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from helpers import read_directory

from benchmarks.synthetic import make_synthetic_result, save_run
from purejaxdqn import report

SHORT_SCHEDULE = {"total_steps": 12_000, "log_every": 4_000, "eval_every": 6_000}


def decode_svgs(page):
    return [base64.b64decode(data).decode() for data in re.findall('base64,([^"]+)', page)]


def test_report_writes_figures_and_command_that_repeats_run(run_copy, command):
    before = read_directory(run_copy)
    assert command("report", run_copy, "--figures", run_copy)[0] == 0
    after = read_directory(run_copy)
    assert {path: after[path] for path in before} == before
    for name in ("final-returns", "training-curves", "greedy-curves"):
        assert after[run_copy / f"{name}.png"].startswith(b"\x89PNG")
        assert b"/FontFile2" in after[run_copy / f"{name}.pdf"]  # an embedded TrueType font

    (command_line,) = re.findall("<code>(.*)</code>", Path("report.html").read_text("utf-8"))
    assert command(*shlex.split(html.unescape(command_line))[1:], "--out", "repeated")[0] == 0
    assert Path("repeated/config.toml").read_text() == (run_copy / "config.toml").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--out", "run/summary.json"], "--out must name a .html file"),
        (["--out", "missing/report.html"], "not a writable directory"),
        (["--figures", "run/summary.json"], "not a writable directory"),
        (["--figures", "report.html/figures"], "the report itself"),
        (["--figures", ""], "must name a directory, but it is empty"),
    ],
)
def test_invalid_output_path_writes_nothing(flags, message, command, tmp_path):
    run_directory = save_run(make_synthetic_result([9], **SHORT_SCHEDULE), tmp_path / "run")
    before = read_directory(tmp_path)
    status, _, stderr = command("report", run_directory, *flags)
    assert status == 2
    assert message in stderr
    assert read_directory(tmp_path) == before


def test_report_omits_unmeasured_plots_and_command_for_custom_env(tmp_path):
    result = make_synthetic_result([-5], env="own:Maze", **SHORT_SCHEDULE)
    missing = np.full_like(result.metrics.loss, np.nan)
    metrics = dataclasses.replace(
        result.metrics, episode_return=missing, predicted_value=missing, true_value=missing
    )
    path = report(dataclasses.replace(result, metrics=metrics), out=tmp_path / "report.html")
    page = path.read_text("utf-8")
    titles = [html.unescape(title) for title in re.findall('alt="([^"]*)"', page)]
    assert titles == ["Each seed's final return on Maze", "Greedy return on Maze"]
    assert "No command repeats this run" in page
    assert "<code>" not in page


def test_report_keeps_names_literal_and_stays_small_with_1000_seeds(tmp_path):
    name = r"_$\nonsense$"
    result = make_synthetic_result(np.linspace(9, 500, 1_000), **SHORT_SCHEDULE)
    page = report({name: result}, out=tmp_path / "report.html").read_text("utf-8")
    svgs = decode_svgs(page)
    assert len(svgs) == 5
    assert all(f">{name}</text>" in svg for svg in svgs)
    assert len(page) < 1_000_000

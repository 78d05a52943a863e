"""Tables as data frames, CSV, LaTeX and notebook HTML."""

import io

import numpy as np
import pandas as pd
import pytest

from benchmarks.synthetic import make_synthetic_result
from purejaxdqn import compare

SPECIAL_NAME = r"=SUM(A1) 50% $x_1$ \input{a} <b>"


@pytest.fixture(scope="module")
def comparison():
    runs = {
        name: make_synthetic_result(mean - np.arange(6), env="Acrobot-v1", total_steps=20_000)
        for name, mean in ((SPECIAL_NAME, -100), ("[x]", -300))
    }
    return compare(runs)


def test_csv_escapes_formula_and_keeps_numbers(comparison):
    row = pd.read_csv(io.StringIO(comparison.to_csv())).iloc[0]
    assert (row["run"], row["mean"], row["seeds"]) == ("'" + SPECIAL_NAME, -102.5, 6)


def test_frame_has_interval_columns(comparison):
    row = comparison.to_frame().iloc[0]
    assert (row["mean"], row["mean low"], row["mean high"]) == comparison.runs[0].scores.mean


def test_latex_escapes_special_characters(comparison):
    latex = comparison.to_latex()
    escaped = r"=SUM(A1) 50\% \$x\_1\$ \textbackslash{}input\{a\} \textless{}b\textgreater{}"
    assert f"{escaped} & 6 & $-$102" in latex
    assert "\n{[}x] & " in latex


def test_notebook_displays_escaped_html_and_png(comparison):
    html = comparison._repr_html_()
    assert "&lt;b&gt;" in html
    assert "a} <b>" not in html
    assert "<td>Acrobot-v1</td>" in comparison.runs[0].result._repr_html_()
    assert comparison.plot()._repr_png_().startswith(b"\x89PNG")

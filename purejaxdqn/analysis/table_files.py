"""Exporting a comparison's tables as data frames, CSV and LaTeX, with run names escaped."""

import re
from pathlib import Path
from typing import Any

import pandas as pd

from purejaxdqn.analysis.comparison_data import ComparisonData
from purejaxdqn.analysis.table_layout import EMPTY_CELL_TEXT, Cell, Table
from purejaxdqn.analysis.tables import make_tables
from purejaxdqn.statistics.intervals import Estimate
from purejaxdqn.storage.files import write_atomically

LATEX_ESCAPES = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # At the start of a row, these would be parsed as options of the preceding line break.
    "[": "{[}",
    "*": "{*}",
}


def write_tables(comparison: ComparisonData, directory: Path) -> None:
    """Write each table of `comparison` to `directory`, as table-NAME.csv and table-NAME.tex."""
    directory.mkdir(parents=True, exist_ok=True)
    for name, table in make_tables(comparison).items():
        # Without the byte order mark, Excel would misread non-ASCII characters.
        write_atomically(directory / f"table-{name}.csv", format_csv(table).encode("utf-8-sig"))
        write_atomically(directory / f"table-{name}.tex", format_latex(table))


def to_data_frame(table: Table) -> pd.DataFrame:
    """Convert `table`. An estimate becomes three columns: its value and its interval's bounds."""
    rows = []
    for cells in table.rows:
        row: dict[str, Any] = {}
        for column, cell in zip(table.columns, cells, strict=True):
            if isinstance(cell.value, Estimate):
                row[column], row[f"{column} low"], row[f"{column} high"] = cell.value
            elif cell.value is not None:
                row[column] = cell.value
            else:
                row[column] = None if cell.text == EMPTY_CELL_TEXT else cell.text
        rows.append(row)
    return pd.DataFrame(rows)


def format_csv(table: Table) -> str:
    """Return `table` as CSV, with the columns of `to_data_frame`."""
    frame = to_data_frame(table).map(_escape_formula).rename(columns=_escape_formula)
    return str(frame.to_csv(index=False, lineterminator="\n"))


def format_latex(table: Table) -> str:
    """Return `table` as a `tabular` environment, with the rules of the booktabs package."""

    def format_row(cells: list[Cell]) -> str:
        return " & ".join(map(_format_latex_cell, cells)) + r" \\"

    lines = [
        r"\begin{tabular}{" + "l" * len(table.columns) + "}",
        r"\toprule",
        format_row([Cell(column) for column in table.columns]),
        r"\midrule",
        *map(format_row, table.rows),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def _escape_formula(value: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would otherwise evaluate as a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def _format_latex_cell(cell: Cell) -> str:
    text = cell.full_text.translate(str.maketrans(LATEX_ESCAPES))
    if cell.value is None:
        return text
    return re.sub(r"(?<!e)-(?=\d)", "$-$", text)  # a minus sign, except in an exponent

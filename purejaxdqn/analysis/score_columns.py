"""Parsing and validation of the columns of a table of external scores.

Throughout, `row_noun` is the word for a row in error messages: "line" for a file, else "row".
"""

import numpy as np
import pandas as pd

from purejaxdqn.analysis.canonical_names import (
    normalize_name,
    normalize_seed,
    require_consistent_spelling,
)
from purejaxdqn.analysis.score_file import OPTIONAL_COLUMNS
from purejaxdqn.errors import MAX_FLOAT32, InputError

NUMERIC_COLUMNS = ("score", "step")


def parse_columns(frame: pd.DataFrame, row_noun: str, delimiter: str | None) -> pd.DataFrame:
    """Convert the numeric columns of `frame` to floats, and the others to canonical names.

    Args:
        frame: a table with the required columns and any of the optional ones.
        row_noun: the word for a row in error messages.
        delimiter: the delimiter of the file that `frame` was read from, if any.

    Returns:
        A table with the same index, without any optional column that is entirely empty.

    Raises:
        InputError: if a cell is empty, ambiguous or out of range.
    """
    columns = {}
    for column, cells in frame.items():
        text = _to_text(cells, column)
        if column in OPTIONAL_COLUMNS and not text.any():
            continue
        if (is_blank := text == "").any():
            hint = "; write nan for a seed that diverged" if column == "score" else ""
            raise InputError(f"{row_noun} {frame.index[is_blank][0]} has no {column}{hint}")
        if column not in NUMERIC_COLUMNS:
            columns[column] = _parse_names(text, column)
            continue
        if pd.api.types.is_numeric_dtype(cells):
            values = cells.to_numpy(float)
        else:
            values = _parse_numbers(text, column, row_noun, delimiter)
        _check_range(values, frame.index, column, row_noun)
        columns[column] = values
    return pd.DataFrame(columns, frame.index)


def _to_text(cells: pd.Series, column: str) -> pd.Series:
    """Return `cells` as stripped strings. A missing score becomes "nan", and any other cell ""."""
    missing_text = "nan" if column == "score" else ""
    text = cells.astype(object).where(cells.notna(), missing_text).map(str).str.strip()
    if column in NUMERIC_COLUMNS:
        return text
    return text.map({cell: normalize_name(cell) for cell in text.unique()})


def _parse_names(cells: pd.Series, column: str) -> np.ndarray:
    if column == "seed":
        cells = cells.map({seed: normalize_seed(seed) for seed in cells.unique()})
    require_consistent_spelling(cells.unique(), column)
    return np.asarray(cells)


def _parse_numbers(
    cells: pd.Series, column: str, row_noun: str, delimiter: str | None
) -> np.ndarray:
    """Parse a column whose decimal separator is "." or ",". The other one may group thousands."""
    cells = cells.str.replace("−", "-").str.replace(r"(?<=\d)[\s'’_](?=\d{3})", "", regex=True)
    matches = []  # for each convention, whether each cell is valid in it
    candidates = []  # the values under each convention in which every cell is valid
    for decimal, thousands in ((".", ","), (",", ".")):
        integer = rf"[1-9]\d{{0,2}}(?:\{thousands}\d{{3}})+|\d+"
        number = rf"[+-]?(?:(?:{integer})(?:\{decimal}\d*)?|\{decimal}\d+)(?:e[+-]?\d+)?|nan"
        matches.append(cells.str.fullmatch(number, case=False).to_numpy(bool))
        if matches[-1].all():
            standardized = cells.str.replace(thousands, "").str.replace(decimal, ".")
            candidates.append(standardized.to_numpy(float))
    if not candidates:
        is_number = np.any(matches, axis=0)
        # If the column only mixes the conventions, report the first cell with a decimal comma.
        index = np.argmin(matches[0] if is_number.all() else is_number)
        raise InputError(
            f"{row_noun} {cells.index[index]}: the {column} {cells.iloc[index]!r} is not a number, "
            "or not in the same format as the rest of its column"
        )
    if column == "step":  # steps are integers, so "10,000" and "10.000" both mean ten thousand
        return np.max(candidates, axis=0)
    is_ambiguous = ~np.isclose(candidates[0], candidates[-1], equal_nan=True)
    # Locales with a decimal comma delimit their CSV files with semicolons.
    may_use_decimal_comma = delimiter == ";" or cells.str.contains(",").any()
    if is_ambiguous.any() and may_use_decimal_comma:
        raise InputError(
            f"{row_noun} {cells.index[is_ambiguous][0]}: the score {cells[is_ambiguous].iloc[0]} "
            "is ambiguous, because it may have a decimal or a thousands separator; "
            "save scores with two or four decimals"
        )
    return candidates[0]


def _check_range(values: np.ndarray, row_labels: pd.Index, column: str, row_noun: str) -> None:
    if column == "score":
        expected, is_invalid = "finite as a float32", np.abs(values) > MAX_FLOAT32
    else:
        expected, is_invalid = "a non-negative integer", ~(values >= 0) | (values % 1 != 0)
    if is_invalid.any():
        raise InputError(
            f"{row_noun} {row_labels[is_invalid][0]}: a {column} must be {expected}, "
            f"not {values[is_invalid][0]:g}"
        )

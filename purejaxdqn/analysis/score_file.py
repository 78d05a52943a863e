"""Reading a CSV file of scores into text cells."""

import csv
import io
import re
from pathlib import Path
from typing import Any

import pandas as pd

from purejaxdqn.analysis.canonical_names import normalize_name
from purejaxdqn.config.formatting import escape_unprintable, format_list
from purejaxdqn.errors import InputError

REQUIRED_COLUMNS = ("method", "env", "score")
OPTIONAL_COLUMNS = ("seed", "step")
EXPECTED_FORMAT = (
    "a score file is a CSV whose header must name method, env and score, and may name seed and step"
)
MAX_FILE_BYTES = 100_000_000
MAX_HEADER_LINE = 20  # titles and comments may precede the header
MAX_HEADER_LENGTH = 100_000
DELIMITERS = ",;\t"


def normalize_column(name: Any) -> str:
    """Return the column header `name` in canonical form: lower case and without quotes."""
    return normalize_name(str(name)).strip('"').lower()


def read_cells(path: Path) -> tuple[pd.DataFrame, str]:
    """Read the score file at `path`, skipping blank lines.

    Returns:
        Its cells as strings, indexed by line number, and its delimiter.

    Raises:
        InputError: if the file is unreadable, is not UTF-8 CSV, or lacks a required column.
    """
    lines = io.StringIO(_read_text(path))
    header_line, delimiter, names = _read_header(lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = {}
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                rows[header_line + reader.line_num] = cells
    except csv.Error as error:
        line_number = header_line + reader.line_num
        raise InputError(f"line {line_number} is not valid CSV: {error}") from None
    # Spreadsheets pad the header with empty cells.
    while not names[-1].strip():
        names.pop()
    for line_number, cells in rows.items():
        if any(map(str.strip, cells[len(names) :])):
            raise InputError(
                f"line {line_number} has more cells than the header; a name or number with a "
                f"{delimiter!r} in it needs quotes"
            )
    padded = [(cells + [""] * len(names))[: len(names)] for cells in rows.values()]
    return pd.DataFrame(padded, index=list(rows), columns=names, dtype=object), delimiter


def _read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"larger than {MAX_FILE_BYTES:,} bytes; {EXPECTED_FORMAT}")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(error.strerror) from None
    except UnicodeDecodeError:
        raise InputError(f'not UTF-8 text; {EXPECTED_FORMAT}. Save it as "CSV UTF-8"') from None


def _read_header(lines: io.StringIO) -> tuple[int, str, list[str]]:
    """Consume `lines` through the header, and return its line number, delimiter and names."""
    first_row: list[str] = []  # for the error message
    for line_number in range(1, MAX_HEADER_LINE + 1):
        line = lines.readline()[:MAX_HEADER_LENGTH]
        delimiter = max(DELIMITERS, key=line.count)
        names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        if set(REQUIRED_COLUMNS) <= set(map(normalize_column, names)):
            return line_number, delimiter, names
        if not first_row and re.search(r"\w", line) and not line.startswith(("#", "sep=")):
            first_row = names
    if not first_row:
        raise InputError(f"{EXPECTED_FORMAT}, but it has nothing")
    actual = escape_unprintable(format_list([name[:30] for name in first_row]))
    raise InputError(f"{EXPECTED_FORMAT}, but it has {actual}")

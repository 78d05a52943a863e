"""The table type, and its layout as text for a terminal."""

import io
import textwrap
from typing import Any, NamedTuple

import rich.table
from rich.console import Console
from rich.text import Text

LINE_WIDTH = 100
EMPTY_CELL_TEXT = "-"


class Cell(NamedTuple):
    text: str
    detail: str = ""  # secondary text, such as a confidence interval
    value: Any = None  # the number or `Estimate` that the text represents

    @property
    def full_text(self) -> str:
        """The text, followed by any detail in parentheses."""
        return f"{self.text} ({self.detail})" if self.detail else self.text


class Table(NamedTuple):
    title: str
    caption: str
    columns: list[str]
    rows: list[list[Cell]]


type Row = dict[str, Cell | None]  # by column; None is an empty cell


def make_table(title: str, caption: str, rows: list[Row]) -> Table:
    """Return a table of `rows` with `title` and `caption`, omitting entirely empty columns.

    If only one column remains, it holds just the rows' names, and the table gets no rows.
    """
    columns = [name for name in rows[0] if any(row[name] for row in rows)] if rows else []
    cells = [[row[name] or Cell(EMPTY_CELL_TEXT) for name in columns] for row in rows]
    return Table(title, caption, columns, cells if len(columns) > 1 else [])


def format_table(table: Table) -> str:
    """Return `table` as text with aligned columns, between its title and its caption."""
    grid = rich.table.Table.grid(padding=(0, 0, 0, 2), pad_edge=True, collapse_padding=False)
    grid.add_row(*map(Text, table.columns))
    for row in table.rows:
        grid.add_row(*(Text(cell.full_text) for cell in row))
    console = Console(file=io.StringIO(), width=1_000_000)  # so that no row wraps
    lines = [
        "".join(segment.text for segment in segments).rstrip()
        for segments in console.render_lines(grid, pad=False)
    ]
    caption = textwrap.wrap(table.caption, LINE_WIDTH, initial_indent="  ", subsequent_indent="  ")
    return "\n".join([table.title, *lines, *caption])


def format_sentences(sentences: list[str]) -> str:
    """Start each of `sentences` on a new line, and wrap it without breaking a run's name."""
    wrapper = textwrap.TextWrapper(
        LINE_WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(map(wrapper.fill, sentences))

"""The size, colours and file formats that all figures share."""

import contextlib
import io
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple, override

import matplotlib.style
from matplotlib.figure import Figure

BLUE, ORANGE, GRAY = "#0072B2", "#D55E00", "#777777"
# Okabe and Ito's colour-blind-safe palette, without the yellow, which has no contrast on white.
COLORS = (BLUE, ORANGE, "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
MARKERS = "os^Dv*"  # distinguish the lines without colour
MAX_LINES = len(COLORS)  # the number of runs or methods that a line plot shows

RC_PARAMS: Any = {
    "text.parse_math": False,  # a $ in a run's name is a literal dollar sign
    "font.size": 10,
    "legend.fontsize": 9,
    "legend.frameon": False,
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "lines.markersize": 4,
    "pdf.fonttype": 42,  # TrueType; publishers reject the default, Type 3
    "svg.fonttype": "none",  # use the browser's fonts, which cover more scripts than Matplotlib's
    "svg.hashsalt": "purejaxdqn",  # makes the element IDs deterministic
}
# By file format. Omitting the date makes the files reproducible.
METADATA: dict[str, dict[str, Any]] = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}

type LineStyles = dict[str, dict[str, Any]]  # keyword arguments of `Axes.plot`, by label


class PaperFigure(Figure):
    """A figure that is always saved with `RC_PARAMS`, and displays in a notebook without pyplot."""

    @override
    def savefig(self, *args: Any, **kwargs: Any) -> None:
        with matplotlib.rc_context(RC_PARAMS):
            super().savefig(*args, **kwargs)

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


class Plot(NamedTuple):
    """One figure of a report."""

    name: str  # the stem of its files; "learning_curve" is reserved for a run directory's figure
    caption: str
    figure: Figure

    def render(self, file_format: str) -> bytes:
        """Return the figure as a file in `file_format`: "png", "pdf" or "svg"."""
        buffer = io.BytesIO()
        with use_paper_style(), warnings.catch_warnings():
            if file_format == "svg":
                warnings.filterwarnings("ignore", "Glyph .* missing")
            dpi = 200 if file_format == "svg" else 300
            metadata = METADATA.get(file_format)
            self.figure.savefig(buffer, format=file_format, dpi=dpi, metadata=metadata)
        # Layout takes most of the time, so reuse its result for the next format.
        self.figure.set_layout_engine("none")
        return buffer.getvalue()


def use_paper_style() -> contextlib.AbstractContextManager[None]:
    """Return a context in which `RC_PARAMS` replaces the user's Matplotlib settings."""
    return matplotlib.style.context(RC_PARAMS, after_reset=True)


def assign_line_styles(labels: Iterable[str]) -> LineStyles:
    """Assign a colour and a marker to each distinct label, in the order of `labels`.

    Each time the colours repeat, the markers are offset by one.
    """
    styles = {}
    for index, label in enumerate(dict.fromkeys(labels)):
        cycle, color_index = divmod(index, len(COLORS))
        marker = MARKERS[(color_index + cycle) % len(MARKERS)]
        styles[label] = {"color": COLORS[color_index], "marker": marker}
    return styles

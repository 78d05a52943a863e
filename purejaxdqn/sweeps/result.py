"""`SweepResult`: the ranking and the winner of a finished sweep."""

from pathlib import Path
from typing import NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from purejaxdqn.analysis.comparison import Comparison, compare
from purejaxdqn.analysis.ranking import RankedRun
from purejaxdqn.analysis.table_files import to_data_frame
from purejaxdqn.analysis.tables import make_final_scores_table
from purejaxdqn.config.formatting import get_point
from purejaxdqn.storage.result import Result


class SweepResult(NamedTuple):
    """The result of `sweep`.

    Attributes:
        folder: the sweep's directory.
        axes: the swept settings. An environment's parameter is "env_params.NAME".
        ranking: the points, best first within each environment. Offline points without an
            environment have no score, and are only in `to_frame` and `comparison`.
        winner: the best point, trained again on new seeds. It is None if the points have different
            environments, if every seed diverged, or if all points ended with identical weights.
    """

    folder: Path
    axes: list[str]
    ranking: list[RankedRun]
    winner: Result | None

    def comparison(self) -> Comparison:
        """Compare the sweep's points.

        Returns:
            The result of `compare` for the sweep's directory.

        Raises:
            InputError: if the directory can no longer be read.
        """
        return compare(self.folder)

    def to_frame(self) -> pd.DataFrame:
        """Convert the ranking to a table.

        Returns:
            One row per point, with its value on each axis, then its scores.
        """
        if self.ranking:
            results = [run.result for run in self.ranking]
            scores = to_data_frame(make_final_scores_table(self.ranking))
        else:
            comparison = self.comparison()
            results, scores = list(comparison.unscored.values()), comparison.to_frame("held-out")
        points = pd.DataFrame([get_point(result.config, self.axes) for result in results])
        return points.join(scores.drop(columns=self.axes, errors="ignore"))

    def plot(self, name: str | None = None) -> Figure:
        """Draw one of the report's figures for this sweep.

        Args:
            name: the figure's name, as for `Comparison.plot`.

        Returns:
            The Matplotlib figure.

        Raises:
            InputError: if the sweep has no figure called `name`.
        """
        return self.comparison().plot(name)

    def _repr_html_(self) -> str:
        return self.comparison()._repr_html_()

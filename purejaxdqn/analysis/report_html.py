"""Rendering a comparison as a self-contained HTML page."""

import base64
import shlex

import jinja2

import purejaxdqn
from purejaxdqn.analysis.comparison_data import ComparisonData
from purejaxdqn.analysis.conclusions import list_conclusions
from purejaxdqn.analysis.notes import generate_interval_notes, list_notes
from purejaxdqn.analysis.plots import PlotsBySection
from purejaxdqn.analysis.tables import make_tables
from purejaxdqn.config.formatting import escape_unprintable, format_count, format_list
from purejaxdqn.config.parsing import format_flags
from purejaxdqn.config.settings import Config
from purejaxdqn.envs.registry import is_custom
from purejaxdqn.plotting.style import Plot


def render_report(comparison: ComparisonData, plots: PlotsBySection) -> str:
    """Return the HTML report of `comparison`, with `plots` embedded."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    runs, sweeps = comparison.runs, comparison.sweeps
    commands = [
        (f"the winner of {sweep.name}", _format_train_command(sweep.winner.config))
        for sweep in sweeps
        if sweep.winner
    ]
    commands += [
        (run.name, _format_train_command(run.result.config)) for run in runs if run.was_trained
    ]
    commands += [(name, _format_train_command(x.config)) for name, x in comparison.unscored.items()]
    results = {run.name: run.result for run in runs} | comparison.unscored
    point_names = {name for sweep in sweeps for name in sweep.points}
    title_names = [sweep.name for sweep in sweeps]
    title_names += [name for name in results if name not in point_names]
    title = format_list(title_names)
    if comparison.aggregate and comparison.has_overview and not sweeps:
        methods = format_count(len(comparison.aggregate.methods), "method")
        title = f"{methods} on {len(comparison.aggregate.normalization)} environments"
    return templates.get_template("report.html.jinja").render(
        title=title,
        run_count=format_count(len(results), "run"),
        seed_count=format_count(sum(result.config.seeds for result in results.values()), "seed"),
        version=purejaxdqn.__version__,
        conclusions=list_conclusions(comparison),
        notes=list_notes(comparison),
        tables=make_tables(comparison),
        plots=plots,
        has_overview=comparison.has_overview,
        interval_notes=generate_interval_notes(runs),
        commands=commands,
        to_data_url=_to_data_url,
    )


def _format_train_command(config: Config) -> str | None:
    """Return the command that trains `config`, or None if it needs custom Python objects."""
    components = (
        config.env,
        config.eval_env,
        config.network,
        config.optimizer,
        config.loss,
        config.dataset,
    )
    if any(map(is_custom, components)):
        return None
    return escape_unprintable(shlex.join(["purejaxdqn", "train", *format_flags(config)]))


def _to_data_url(plot: Plot) -> str:
    """Encode `plot` for an <img>, where an SVG cannot run scripts or duplicate another's IDs."""
    return "data:image/svg+xml;base64," + base64.b64encode(plot.render("svg")).decode()

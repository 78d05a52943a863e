"""`purejaxdqn evaluate`, `export` and `play`: the commands that use a run's policies."""

import contextlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import purejaxdqn
from purejaxdqn.cli.stdout import reserve_stdout
from purejaxdqn.config.fields import validate_episode_count
from purejaxdqn.config.formatting import format_count
from purejaxdqn.config.parsing import parse_count, parse_setting
from purejaxdqn.config.settings import SETTINGS
from purejaxdqn.envs.registry import DEFAULT_ENV, ENVIRONMENTS
from purejaxdqn.errors import require_package
from purejaxdqn.storage.files import check_output_file, write_atomically
from purejaxdqn.storage.run_directory import RunDirectory

if TYPE_CHECKING:
    from purejaxdqn.policy.loader import Policy


def add_commands(subparsers: Any) -> None:
    """Add `evaluate`, `export` and `play` to the main parser's `subparsers`."""
    parser = _add_parser(subparsers, "evaluate", "evaluate every seed on new episodes")
    parser.set_defaults(command=run_evaluate_command)
    parser.add_argument(
        "--episodes", metavar="N", default="100", help="episodes per seed (default: 100)"
    )
    parser.add_argument(
        "--eval-env",
        metavar="NAME",
        help="environment to score on, with the run's spaces (default: that of its evaluations)",
    )
    parser.add_argument(
        "--env-param",
        dest="env_params",
        metavar="NAME=VALUE",
        action="extend",
        nargs="+",
        help="overrides of the scored environment's parameters",
    )
    parser.add_argument(
        "--eval-epsilon",
        metavar="X",
        help="probability of a random legal action; 0 is greedy (default: the run's)",
    )
    parser.add_argument(
        "--gymnasium",
        action="store_true",
        help="evaluate on the Gymnasium original of a built-in environment",
    )
    parser.add_argument(
        "--json", action="store_true", dest="as_json", help="print JSON, with every seed's score"
    )

    parser = _add_parser(subparsers, "export", "write one seed's network as an ONNX model")
    parser.set_defaults(command=run_export_command)
    _add_single_seed_flags(parser, default_output="RUN/policy.onnx")

    parser = _add_parser(subparsers, "play", "render one episode as a GIF, with its Q-values")
    parser.set_defaults(command=run_play_command)
    _add_single_seed_flags(parser, default_output="RUN/episode.gif, or cartpole.gif")


def run_evaluate_command(
    run: str,
    env: str | None,
    best: bool,
    episodes: str,
    eval_env: str | None,
    env_params: list[str] | None,
    eval_epsilon: str | None,
    gymnasium: bool,
    as_json: bool,
) -> None:
    """Print new scores for `run`. Each argument is the value of a flag in `add_commands`.

    Raises:
        InputError: if a flag is invalid, or `run` cannot be loaded.
    """
    episode_count = validate_episode_count(parse_count("episodes", episodes))
    epsilon = _parse_optional("eval_epsilon", eval_epsilon)
    settings = {} if epsilon is None else {"eval_epsilon": epsilon}
    with reserve_stdout() if as_json else contextlib.nullcontext() as stdout:
        RunDirectory(run).read_record()  # raises before JAX is imported
        evaluation = purejaxdqn.evaluate(
            run,
            _parse_optional("env", env),
            episodes=episode_count,
            best=best,
            gymnasium=gymnasium,
            eval_env=_parse_optional("eval_env", eval_env),
            env_params=_parse_optional("env_params", env_params),
            **settings,
        )
        from purejaxdqn.cli.printing import print_scores
        from purejaxdqn.plotting.labels import describe_scored_env
        from purejaxdqn.statistics.intervals import make_formatter
        from purejaxdqn.storage.outputs import serialize_scored_env, serialize_scores
        from purejaxdqn.storage.result import format_steps

        returns, scores, best_seed = evaluation.eval_return, evaluation.scores, evaluation.best_seed
        assert evaluation.seed_steps is not None
        if as_json:
            document = {
                **serialize_scores(returns, scores),
                **serialize_scored_env(evaluation.config),
                "best_seed": best_seed,
                "seed_steps": evaluation.seed_steps.tolist(),
                "finished": evaluation.is_finished,
            }
            print(json.dumps(document, allow_nan=False), file=stdout)
            return

    heading = format_count(episode_count, "fresh episode")
    if evaluation.config.has_eval_env:
        heading += f" on {describe_scored_env(evaluation.config)}"
    if gymnasium:
        heading += " in Gymnasium"
    elif evaluation.config.scored_env in ENVIRONMENTS:
        heading += " in gymnax"
    if best:
        heading += ", with each seed's best weights"
    rows = {}
    if not evaluation.is_finished:
        rows["unfinished run"] = f"weights of {format_steps(evaluation.seed_steps)}"
    if best_seed is not None:
        best_return = make_formatter(scores.mean)(returns[best_seed])
        rows["run's best seed"] = f"seed {best_seed}, {best_return}"
    print_scores(heading, evaluation, rows)


def run_export_command(
    run: str, env: str | None, best: bool, out: str | None, seed: str | None
) -> None:
    """Write one seed of `run` as ONNX. Each argument is the value of a flag in `add_commands`.

    Raises:
        InputError: if a flag is invalid, `run` cannot be loaded, or onnx is not installed.
    """
    require_package("onnx", "export")
    path = _resolve_output_path(run, out, "policy.onnx")
    policy = _load_policy(run, env, best, seed)
    path = path if out else _add_checkpoint_step(path, policy)
    write_atomically(path, policy.to_onnx())
    print(f"Wrote {_describe_policy(policy)} to {path}")


def run_play_command(
    run: str, env: str | None, best: bool, out: str | None, seed: str | None
) -> None:
    """Write a GIF of one episode of `run`. Each argument is the value of a flag in `add_commands`.

    Raises:
        InputError: if a flag is invalid, or `run` cannot be loaded.
    """
    is_cartpole = RunDirectory(run).read_record().config.env == DEFAULT_ENV
    path = _resolve_output_path(run, out, "cartpole.gif" if is_cartpole else "episode.gif")
    policy = _load_policy(run, env, best, seed)
    from purejaxdqn.policy.animation import render_episode

    gif, step_count, total_reward, is_done = render_episode(policy)
    path = path if out else _add_checkpoint_step(path, policy)
    write_atomically(path, gif)
    length = f"{'which lasted' if is_done else 'in its first'} {step_count:,} steps"
    print(
        f"Wrote {_describe_policy(policy)}, {length}, to {path}. "
        f"Its return was {total_reward:,.5g}."
    )


def _add_parser(subparsers: Any, name: str, description: str) -> Any:
    """Add the command `name` with the flags that all three share, and return its parser."""
    parser = subparsers.add_parser(name, help=description, description=description)
    parser.add_argument(
        "run", metavar="RUN", help="directory of a run; if unfinished, its checkpoint is used"
    )
    parser.add_argument(
        "--env",
        metavar="MODULE:NAME",
        help="the run's environment, which must be named again if it is a custom one",
    )
    parser.add_argument(
        "--best",
        action="store_true",
        help="use the weights of a seed's highest evaluation, instead of its final weights",
    )
    return parser


def _add_single_seed_flags(parser: Any, default_output: str) -> None:
    parser.add_argument("--out", metavar="FILE", help=f"output file (default: {default_output})")
    parser.add_argument("--seed", metavar="N", help="index of the agent (default: the best)")


def _load_policy(run: str, env: str | None, best: bool, seed: str | None) -> Policy:
    seed_index = _parse_optional("seed", seed)
    return purejaxdqn.load_policy(run, seed_index, env=_parse_optional("env", env), best=best)


def _describe_policy(policy: Policy) -> str:
    step = f" at step {policy.step:,} of an unfinished run" if policy.is_from_checkpoint else ""
    return f"seed {policy.seed}{step}"


def _add_checkpoint_step(path: Path, policy: Policy) -> Path:
    """Add the step of an unfinished run's `policy`, so that no file passes for the final one."""
    return path.with_stem(f"{path.stem}_step_{policy.step}") if policy.is_from_checkpoint else path


def _parse_optional(setting: str, text: str | list[str] | None) -> Any:
    return None if text is None else parse_setting(SETTINGS[setting], text)


def _resolve_output_path(run: str, out: str | None, default_name: str) -> Path:
    """Return the validated path `out`, or by default the file `default_name` in `run`."""
    directory = RunDirectory(run)
    directory.read_record()  # raises if `run` is not a run's directory
    path = directory.path / default_name if out is None else out
    return check_output_file(path, Path(default_name).suffix)

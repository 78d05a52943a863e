"""The suite's tables and plot. `rows` and `machine` are as in suite.json."""

from matplotlib.figure import Figure

from benchmarks.harness import Measurements, format_markdown_table

PEERS = ("rejax, vmap", "rejax, a seed to a core", "SBX", "Stable-Baselines3")
# Of the recurrent and the offline rows.
OTHER_PEERS = ("memorax, vmap", "memorax, a seed to a core", "Tianshou", "d3rlpy")
LABELS_BY_ROW = {
    "default": "purejaxdqn, command",
    "through run": "purejaxdqn, run",
    "through jit(vmap)": "purejaxdqn, jit(vmap)",
}


def format_tables(rows: dict[str, Measurements]) -> str:
    """Return `rows` in Markdown, with one table for each set of peers."""
    rows_by_peers: dict[tuple[str, ...], dict[str, Measurements]] = {}
    for name, row in rows.items():
        peers = OTHER_PEERS if row["config"]["recurrent"] or row["config"]["offline"] else PEERS
        rows_by_peers.setdefault(peers, {})[name] = row
    return "\n\n".join(format_table(group, peers) for peers, group in rows_by_peers.items())


def format_table(rows: dict[str, Measurements], peers: tuple[str, ...]) -> str:
    """Return `rows` in Markdown. Each of `peers` has its training time over purejaxdqn's."""

    def format_cells(name: str, row: Measurements) -> list[str]:
        timing = row["ours"]
        speedups = {
            peer: f"{peer_timing['train_s'] / timing['train_s']:.1f}×"
            for peer, peer_timing in row["peers"].items()
        }
        return [
            name,
            f"{row['config']['seeds']:,} × {timing['env_steps']:,}",
            f"{timing['train_s']:.1f}",
            f"{timing['whole_s'] - timing['train_s']:.1f}",
            f"{timing['peak_gb']:.2f}",
            f"{row['share_of_peak']:.0%}",
            *(speedups.get(peer, "–") for peer in peers),
        ]

    header = ["Row", "Seeds × steps", "Train s", "Other s", "Peak GB", "Of peak", *peers]
    return format_markdown_table(header, [format_cells(name, row) for name, row in rows.items()])


def format_replay_sizes(row: Measurements) -> str:
    """Return a sentence that compares the replay buffer of `row` with Stable-Baselines3's."""
    gigabytes = row["ours"]["replay_bytes"] / 1e9
    peer_gigabytes = row["peers"]["Stable-Baselines3"]["replay_bytes"] / 1e9
    return (
        f"On {row['config']['env']}, a replay buffer of {row['config']['buffer_size']:,} steps "
        f"takes {gigabytes:.2f} GB, and {peer_gigabytes:.2f} GB in Stable-Baselines3."
    )


def plot_throughput(rows: dict[str, Measurements], machine: Measurements) -> Figure:
    """Return a bar plot of the default row's steps per second, by interface and by peer."""
    from purejaxdqn.plotting.style import BLUE, GRAY  # imports JAX, so it must follow the timing

    default_row = rows["default"]
    timings = {label: rows[name]["ours"] for name, label in LABELS_BY_ROW.items() if name in rows}
    timings |= default_row["peers"]
    seed_count = default_row["config"]["seeds"]
    step_count = seed_count * default_row["ours"]["env_steps"]
    speeds = {label: step_count / timing["train_s"] for label, timing in timings.items()}
    labels = sorted(speeds, key=lambda label: speeds[label])

    figure = Figure(figsize=(8, 3.1), dpi=130, layout="constrained")
    axes = figure.subplots()
    colors = [GRAY if label in PEERS else BLUE for label in labels]
    bars = axes.barh(labels, [speeds[label] for label in labels], color=colors)
    axes.bar_label(bars, [f"{speeds[label]:,.0f}" for label in labels], padding=4)
    axes.set(xticks=[], xmargin=0.12)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    hardware = f"{machine['cores']} CPU cores" if machine["backend"] == "cpu" else machine["device"]
    title = f"Training steps per second: double DQN on CartPole, {seed_count} seeds, {hardware}"
    figure.suptitle(title, x=0.01, ha="left")
    return figure

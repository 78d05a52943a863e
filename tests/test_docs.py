"""The manual's examples run as written, apart from fewer seeds and steps, and its links resolve."""

import contextlib
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import needs_box2d

import purejaxdqn
from docs import generate_settings
from purejaxdqn import evaluate, load_run
from purejaxdqn.cli.main import main

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
# .ci/run covers installation, and the runtime's tests read the TensorBoard events.
EXTERNAL_COMMANDS = ("pip ", "python3 -m venv ", "tensorboard ")
# Applied to every example, to shorten it.
SUBSTITUTIONS = {
    r"seeds=32\b": "seeds=2",
    r"total_steps=20_000": "total_steps=10_100",  # the default `learning_starts` is 10,000
    r"--steps 100000": "--steps 2000",
    r'"offline", seeds=2\)': '"offline", seeds=2, total_steps=200)',
    r"--preset offline": "--preset offline --eval-every 0",
    r"n_trials=12": "n_trials=8",
    r",Acrobot-v1,": ",",  # of a sweep's three environments, this one is the slowest to compile
    r'"tuned"\), env=Inventory': '"tuned", seeds=1, total_steps=2_000), env=Inventory',
}


def read_sections(page):
    """Return the text of `page` by second-level heading. The introduction has the key ""."""
    introduction, *parts = re.split(r"^## (.*)\n", page.read_text("utf-8"), flags=re.M)
    return {"": introduction} | dict(zip(parts[::2], parts[1::2], strict=True))


def find_code_blocks(text):
    """Return the (language, code) of each fenced block in `text`, with continued lines joined."""
    blocks = re.findall(r"```(sh|python|toml|text)\n(.*?)```", text.replace("\\\n", ""), re.S)
    assert blocks
    return blocks


def parse_commands(script):
    """Return the arguments of each `purejaxdqn` command in the shell `script`."""
    commands = []
    for line in script.replace("python -m purejaxdqn.", "purejaxdqn ").splitlines():
        if not line.startswith(EXTERNAL_COMMANDS):
            program, *arguments = shlex.split(line, comments=True)
            assert program == "purejaxdqn"
            commands.append(arguments)
    return commands


def shorten_command(arguments):
    """Return `arguments` with flags that reduce the seeds and steps of a new run or sweep."""
    if arguments[0] not in ("train", "sweep") or "--resume" in arguments:
        return arguments
    if "--env" in arguments or any(word.startswith("env=") for word in arguments):
        return [*arguments, "--seeds", "2", "--total-steps", "2000"]
    if "--preset" in arguments or "--init-from" in arguments:
        # `tuned` is short on CartPole, and at its full length all examples share one program.
        return [*arguments, "--seeds", "2"]
    return [*arguments, "--seeds", "2", "--total-steps", "10100"]


def run_command(arguments):
    """Run `purejaxdqn` with `arguments` in this process, and require exit status 0."""
    try:
        status = main(arguments)
    except SystemExit as error:  # from --help
        status = error.code
    assert status == 0, arguments


def run_code_blocks(blocks):
    """Run `blocks` in order in the current directory, and return their Python namespace."""
    namespace = {"__name__": __name__}
    for language, code in blocks:
        for pattern, replacement in SUBSTITUTIONS.items():
            code = re.sub(pattern, replacement, code)
        if language == "python":
            exec(code, namespace)
        elif language == "toml":
            Path("settings.toml").write_text(code)
        else:
            for arguments in parse_commands(code):
                run_command(shorten_command(arguments))
    return namespace


def run_page(page, excluded_sections=()):
    """Run the examples of `page` outside `excluded_sections`, and return their namespace."""
    sections = read_sections(page)
    for heading in excluded_sections:
        del sections[heading]
    return run_code_blocks(find_code_blocks("".join(sections.values())))


@pytest.fixture(scope="module")
def tutorial_directory(tmp_path_factory):
    """The working directory after the tutorial, whose runs the other pages reuse."""
    directory = tmp_path_factory.mktemp("tutorial")
    with contextlib.chdir(directory):
        run_page(DOCS / "tutorial.md")
    return directory


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def tutorial_runs(tutorial_directory, tmp_path):
    return shutil.copytree(tutorial_directory / "runs", tmp_path / "runs")


@pytest.fixture
def recorded_configs(monkeypatch):
    """The `Config` of each `train` command. The commands validate their flags but do not train."""
    configs = []
    monkeypatch.setattr("purejaxdqn.run", lambda config, **_: configs.append(config))
    monkeypatch.setattr("purejaxdqn.cli.printing.print_result", print)
    return configs


def test_tutorial_writes_documented_files(tutorial_directory):
    for name in ("runs/tuned/learning_curve.png", "report.html", "cartpole.gif"):
        assert (tutorial_directory / name).is_file()
    assert load_run(tutorial_directory / "runs/tuned").config.n_step == 16


def test_readme_examples_run():
    assert run_page(ROOT / "README.md")["trained"].eval_return.shape == (8,)


def test_training_examples_run():
    namespace = run_page(DOCS / "training.md", excluded_sections=["Variants"])
    assert namespace["trained"].eval_return.shape == (2,)


@pytest.mark.usefixtures("tutorial_runs")
@pytest.mark.parametrize("page", ["runs.md", "comparisons.md", "custom-components.md"])
def test_examples_run_after_tutorial(page):
    run_page(DOCS / page)


def test_offline_examples_run():
    namespace = run_page(DOCS / "offline.md")
    assert namespace["action"] in (0, 1)
    assert len(namespace["recording"].returns) > 1


def read_recipe(heading):
    return find_code_blocks(read_sections(DOCS / "recipes.md")[heading])


def test_population_recipe_is_short_and_replaces_low_learning_rates():
    blocks = read_recipe("Population-based training")
    namespace = run_code_blocks(blocks)
    assert sum(len(code.splitlines()) for _, code in blocks) < 40
    assert namespace["states"].step.tolist() == [50_000] * 16
    assert namespace["lrs"].min() > 1e-5


def test_vmap_recipe_trains_one_agent_per_gravity():
    returns = run_code_blocks(read_recipe("Environment parameters under vmap"))["returns"]
    assert returns.shape == (3,) and (returns >= 8).all()  # no CartPole episode is shorter


def test_optuna_recipe_stops_pruned_trials_early():
    trials = run_code_blocks(read_recipe("Optuna with pruning"))["study"].trials
    last_steps = {"COMPLETE": [], "PRUNED": []}
    for trial in trials:
        last_steps[trial.state.name].append(trial.last_step)
    assert set(last_steps["COMPLETE"]) == {50_000}
    assert min(last_steps["PRUNED"]) < 50_000


def test_wandb_recipe_writes_offline_run(monkeypatch, tmp_path):
    import wandb

    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    try:
        run_code_blocks(read_recipe("Weights & Biases"))
    finally:
        wandb.teardown()
    (log_path,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"eval_return" in log_path.read_bytes()


def test_stable_baselines3_recipe_gives_action():
    assert run_code_blocks(read_recipe("From Stable-Baselines3"))["action"] in (0, 1)


@needs_box2d
def test_lunar_lander_example_runs():
    run_code_blocks(find_code_blocks(read_sections(DOCS / "custom-environments.md")[""]))


def test_suite_example_runs():
    _, python_block = find_code_blocks(read_sections(DOCS / "environments.md")["Other JAX suites"])
    code = python_block[1].replace("total_steps=20_000", "total_steps=1_200")
    assert (run_code_blocks([("python", code)])["result"].eval_return > 0).all()


def test_gymnax_example_runs():
    section = read_sections(DOCS / "custom-environments.md")["gymnax environments"]
    run_code_blocks(find_code_blocks(section))


def test_inventory_example_exports_equal_q_values(tmp_path, monkeypatch):
    def evaluate_two_episodes(*args, **kwargs):
        return evaluate(*args, **kwargs | {"episodes": 2})

    section = read_sections(DOCS / "custom-environments.md")["Example: inventory control"]
    (_, module_source), *blocks = find_code_blocks(section)
    Path("inventory.py").write_text(module_source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("purejaxdqn.evaluate", evaluate_two_episodes)

    namespace = run_code_blocks(blocks)

    expected = namespace["policy"].q_values(namespace["obs"], namespace["shop"].action_masks())
    is_legal = np.isfinite(expected)
    np.testing.assert_allclose(namespace["q_values"][0, is_legal], expected[is_legal], rtol=1e-4)
    assert namespace["agents"].config.env == namespace["rule"].config.env


def test_variant_commands_give_documented_configs(recorded_configs):
    blocks = find_code_blocks(read_sections(DOCS / "training.md")["Variants"])
    script = "".join(code for _, code in blocks)
    assignment = re.search('ZOO="(.*)"\n', script)
    for arguments in parse_commands(
        script.replace(assignment[0], "").replace("$ZOO", assignment[1])
    ):
        run_command(arguments)

    variant, rainbow, *zoo_configs = recorded_configs
    assert variant.dueling and variant.prioritized and variant.n_step == 3
    assert rainbow.noisy and rainbow.head == "c51"
    updates_per_step = [config.updates_per_round / config.train_every for config in zoo_configs]
    assert updates_per_step == [0.5, 1, 0.5]


def test_atari_and_gpu_commands_give_documented_configs(recorded_configs):
    for page, heading in [("environments.md", "Atari"), ("scaling.md", "GPUs")]:
        ((_, script),) = find_code_blocks(read_sections(DOCS / page)[heading])
        (arguments,) = parse_commands(script)
        run_command(arguments)

    atari, gpu = recorded_configs
    assert (atari.seeds, atari.total_steps, atari.encoder) == (2, 800_000, "light")
    assert gpu.backend == "triton"


def test_atari_protocol_commands_give_documented_configs(recorded_configs):
    for _, script in find_code_blocks(read_sections(DOCS / "environments.md")["Atari protocols"]):
        for arguments in parse_commands(script):
            run_command(arguments)

    nature, machado, data_efficient, ram = recorded_configs
    assert nature.terminal_on_life_loss and not machado.terminal_on_life_loss
    assert machado.total_steps * machado.scored_env_params["frameskip"] == 200_000_000
    assert machado.scored_env_params["max_steps_in_episode"] == 18_000 / 5
    assert data_efficient.scored_env_params == nature.env_params | {"max_steps_in_episode": 27_000}
    assert (data_efficient.buffer_size, data_efficient.optimizer) == (100_000, "adam")
    assert ram.frame_stack == 1


def test_memory_and_exploration_commands_give_documented_configs(recorded_configs):
    for page in ("memory.md", "exploration.md"):
        ((_, script),) = find_code_blocks(read_sections(DOCS / page)[""])
        for arguments in parse_commands(script):
            run_command(arguments)

    stacked, chain, pqn, deep_sea = recorded_configs
    assert stacked.frame_stack == 4
    assert chain.recurrent and chain.sequence_length > chain.env_params["memory_length"]
    assert pqn.recurrent and pqn.pqn and pqn.num_envs % pqn.minibatches == 0
    assert (deep_sea.ensemble_size, deep_sea.eps_end, deep_sea.total_steps) == (10, 0, 200_000)


def test_new_loss_needs_one_module_and_one_setting(tmp_path):
    section = read_sections(DOCS / "development.md")["Adding a loss"]
    (_, module_source), (_, declaration) = find_code_blocks(section)
    package = shutil.copytree(ROOT / "purejaxdqn", tmp_path / "purejaxdqn")
    (package / "algorithms/clipped.py").write_text(module_source)
    declarations_path, next_field = package / "config/declarations.py", "    munchausen: bool"
    source = declarations_path.read_text("utf-8")
    declarations_path.write_text(
        source.replace(next_field, f"    {declaration}{next_field}"), "utf-8"
    )

    flags = "--grid clipped=false,true --head c51 --hidden 8 --seeds 1 --total-steps 11000"
    command = [sys.executable, "-m", "purejaxdqn", "sweep", *flags.split(), "--out", "sweep"]
    subprocess.run(command, cwd=tmp_path, check=True)

    double, clipped = (path.read_text() for path in tmp_path.glob("sweep/?_*/metrics.csv"))
    assert double != clipped


def test_settings_page_is_current():
    page = generate_settings.PAGE_PATH.read_text("utf-8")
    assert page == generate_settings.render_page(), "run: python docs/generate_settings.py"


def test_citation_has_current_version():
    assert f"\nversion: {purejaxdqn.__version__}\n" in (ROOT / "CITATION.cff").read_text("utf-8")


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower() for heading in headings]


def test_links_resolve():
    for page in [*ROOT.glob("*.md"), *DOCS.glob("*.md")]:
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            assert not anchor or anchor in list_anchors(target), f"{page.name}: {path}#{anchor}"


def test_readme_lists_every_page():
    table = read_sections(ROOT / "README.md")["Documentation"]
    expected = {page.name for page in DOCS.glob("*.md")} - {"index.md"}
    assert set(re.findall(r"\(docs/(.*?)\)", table)) == expected

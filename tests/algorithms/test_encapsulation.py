"""Package boundaries that import-linter cannot check, found in the syntax tree of each module."""

import ast
from pathlib import Path

import pytest

import purejaxdqn
from purejaxdqn.algorithms.state import State

PACKAGE_DIRECTORY = Path(purejaxdqn.__file__).parent
# No other object has these fields. The other fields of `State`, such as `step`, are common
# names, so they count only on a variable whose name ends in one of `STATE_SUFFIXES`.
UNIQUE_STATE_FIELDS = {"learner", "actors", "streams", "replay"}
STATE_SUFFIXES = ("state", "states")


@pytest.fixture(scope="module")
def modules():
    """The syntax tree of each module, by its path in the package."""
    return {
        path.relative_to(PACKAGE_DIRECTORY): ast.parse(path.read_text("utf-8"))
        for path in sorted(PACKAGE_DIRECTORY.rglob("*.py"))
    }


@pytest.fixture(scope="module")
def adapter_names(modules):
    """The classes in `envs/` that define `reset` and `step`, and their subclasses."""
    classes = [
        node
        for path, tree in modules.items()
        if path.is_relative_to("envs")
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef)
    ]
    names = {
        node.name
        for node in classes
        if {"reset", "step"} <= {getattr(member, "name", None) for member in node.body}
    }
    while (
        subclasses := {node.name for node in classes if collect_names(node.bases) & names} - names
    ):
        names |= subclasses
    return names


def get_last_name(node):
    """Return "c" for `c`, `a.b.c`, `a.c[0]` or `c()`, and "" for any other expression."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name
        case ast.Subscript(value=inner) | ast.Call(func=inner):
            return get_last_name(inner)
    return ""


def collect_names(nodes):
    """Return every variable name and attribute name in the expressions `nodes`."""
    return {get_last_name(child) for node in nodes for child in ast.walk(node)}


def find_type_tests(tree, class_names):
    """Return the lines of `tree` that test whether an object is one of `class_names`."""
    aliases = {
        node.asname
        for node in ast.walk(tree)
        if isinstance(node, ast.alias) and node.name in class_names
    }
    lines = []
    for node in ast.walk(tree):
        match node:
            case ast.Call(func=ast.Name(id="isinstance" | "issubclass"), args=[_, types]):
                tested = [types]
            case ast.Compare(left=ast.Call(func=ast.Name(id="type"))):
                tested = node.comparators
            case ast.MatchClass():
                tested = [node.cls]
            case _:
                continue
        if collect_names(tested) & (class_names | aliases):
            lines.append(node.lineno)
    return lines


def find_state_accesses(tree):
    """Return the lines of `tree` that read or replace a field of `State`."""
    # A field is never called, so a method with the same name belongs to another object.
    callees = {node.func for node in ast.walk(tree) if isinstance(node, ast.Call)}
    lines = []
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=owner, attr=field) if node not in callees:
                fields = {field}
            case ast.Call(func=ast.Name(id="getattr"), args=[owner, ast.Constant(field), *_]):
                fields = {field}
            case ast.Call(func=ast.Attribute(value=owner, attr="_replace")):
                fields = {keyword.arg for keyword in node.keywords}
            case _:
                continue
        is_state = get_last_name(owner).endswith(STATE_SUFFIXES)
        if fields & (set(State._fields) if is_state else UNIQUE_STATE_FIELDS):
            lines.append(node.lineno)
    return lines


def test_only_envs_tests_the_type_of_an_adapter(modules, adapter_names):
    assert {"GymnasiumEnv", "AtariEnv"} <= adapter_names
    violations = [
        f"{path}:{line}"
        for path, tree in modules.items()
        if not path.is_relative_to("envs")
        for line in find_type_tests(tree, adapter_names)
    ]
    assert violations == []


def test_only_algorithms_accesses_a_field_of_state(modules):
    assert set(State._fields) >= UNIQUE_STATE_FIELDS
    assert find_state_accesses(modules[Path("algorithms/dqn.py")])
    violations = [
        f"{path}:{line}"
        for path, tree in modules.items()
        if not path.is_relative_to("algorithms")
        for line in find_state_accesses(tree)
    ]
    assert violations == []


@pytest.mark.parametrize(
    ("source", "expected_lines"),
    [
        ("isinstance(env, GymnasiumEnv)", [1]),
        ("isinstance(env, (str, adapter.AtariEnv))", [1]),
        ("issubclass(type(env), str | AtariEnv)", [1]),
        ("type(env) is AtariEnv", [1]),
        ("from adapter import AtariEnv as Emulated\nisinstance(env, Emulated)", [2]),
        ("match env:\n case GymnasiumEnv(): pass", [2]),
        ("isinstance(env, str)", []),
        ("env: GymnasiumEnv", []),
    ],
)
def test_type_test_is_detected(adapter_names, source, expected_lines):
    assert find_type_tests(ast.parse(source), adapter_names) == expected_lines


@pytest.mark.parametrize(
    ("source", "expected_lines"),
    [
        ("checkpoint.learner.online", [1]),
        ("getattr(checkpoint, 'actors', None)", [1]),
        ("checkpoint._replace(replay=None)", [1]),
        ("state.step", [1]),
        ("self._states[index].diverged", [1]),
        ("get_state().best", [1]),
        ("metrics.step", []),
        ("state.rows", []),
        ("instance.replay(seed, actions)", []),
    ],
)
def test_state_access_is_detected(source, expected_lines):
    assert find_state_accesses(ast.parse(source)) == expected_lines

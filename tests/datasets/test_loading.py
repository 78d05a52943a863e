import io
import json
import zipfile

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces as gym_spaces
from helpers import assert_same

from purejaxdqn import InputError, cgroups
from purejaxdqn.datasets.dataset import load_dataset
from purejaxdqn.datasets.sources import open_columns
from purejaxdqn.datasets.spaces import Spaces, describe_spaces, infer_description, parse_spaces
from purejaxdqn.envs.actions import ActionSpace
from purejaxdqn.envs.spaces import convert_observation_space

BOX = gym_spaces.Box(-9, 9, (2,))


def make_spaces(observation_space=BOX, action_space=None, has_masks=False):
    actions = ActionSpace.from_space(action_space or gym_spaces.Discrete(3))
    return Spaces(convert_observation_space(observation_space), actions, has_masks)


def make_arrays(**overrides):
    """Two episodes of three steps. The first terminates, and the second is truncated."""
    obs = np.float32([[0, 0], [1, 0], [2, 0], [0, 1], [1, 1], [2, 1]])
    return {
        "obs": obs,
        "action": np.int32([0, 1, 2, 2, 1, 0]),
        "reward": np.float32([1, 2, 3, 4, 5, 6]),
        "next_obs": obs + np.float32([1, 0]),
        "terminated": np.arange(6) == 2,
        "truncated": np.arange(6) == 5,
    } | overrides


def replace_value(name, index, value):
    array = make_arrays()[name].astype(np.float64)
    array[index] = value
    return make_arrays(**{name: array})


def infer_spaces(source, dropped_keys=(), **overrides):
    with open_columns(source) as columns:
        return parse_spaces(infer_description(columns, overrides, dropped_keys))


FORMS = {
    "float64": lambda x: x.astype(np.float64),
    "columns": lambda x: x.reshape(len(x), -1),
    "int64": lambda x: x.astype(np.int64),
    "big-endian": lambda x: x.astype(">f4"),
    "Fortran order": np.asfortranarray,
    "lists": lambda x: x.tolist(),
}


@pytest.mark.parametrize("convert", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("save", [None, np.savez, np.savez_compressed])
def test_every_form_gives_same_transitions(tmp_path, convert, save):
    source = {name: convert(array) for name, array in make_arrays().items()}
    if save:
        save(tmp_path / "logs.npz", **source, notes=np.array([{"never": "unpickled"}]))
        source = tmp_path / "logs.npz"
    dataset = load_dataset(source, make_spaces())
    transitions = dataset.transitions._asdict()
    assert_same({name: transitions[name] for name in make_arrays()}, make_arrays())
    assert dataset.digest == load_dataset(make_arrays(), make_spaces()).digest


def test_episode_end_without_flag_is_truncation():
    dataset = load_dataset(make_arrays(terminated=[0] * 6, truncated=[0] * 6), make_spaces())
    assert np.flatnonzero(dataset.transitions.truncated).tolist() == [2, 5]
    assert "2 episodes, whose mean return is 10.5; marked 2 rows" in dataset.describe()


def test_termination_takes_precedence_over_truncation():
    dataset = load_dataset(make_arrays(truncated=[0, 0, 1, 0, 0, 1]), make_spaces())
    assert np.flatnonzero(dataset.transitions.truncated).tolist() == [5]


INVALID = {
    r"row 4, reward is nan": replace_value("reward", 4, np.nan),
    r"row 1, reward is 1e\+300, .* finite in float32": replace_value("reward", 1, 1e300),
    r"row 3, obs\[1\] is inf": replace_value("obs", (3, 1), np.inf),
    r"row 0, next_obs\[0\] is nan.*\(2 rows": replace_value("next_obs", slice(2), np.nan),
    r"row 5, action is 3.0, .* from 0 to 2": replace_value("action", 5, 3),
    r"row 2, action is -1": replace_value("action", 2, -1),
    r"row 1, action is 0.5": replace_value("action", 1, 0.5),
    r"row 1, terminated is 0.99, .* 0 or 1": replace_value("terminated", 1, 0.99),
    r"obs has 7 rows and reward has 6": make_arrays(obs=np.zeros((7, 2))),
    r"row 0 has shape \(3,\).*of shape \(2,\)": make_arrays(obs=np.zeros((6, 3))),
    r"action must be an array of real numbers": make_arrays(action=list("abcabc")),
    r"obs must be an array whose rows": make_arrays(obs=[[1, 2], [3]]),
    r"obs is missing.*has observations": {"observations": np.zeros(3)},
    r"1 to 1,000,000,000 rows, not 0": {name: x[:0] for name, x in make_arrays().items()},
    r"needs the arrays action_mask": make_arrays(legal_actions=np.ones((6, 3))),
    r"not list": [1, 2],
    r"No such file": "missing.npz",
}


@pytest.mark.parametrize(("message", "source"), INVALID.items(), ids=range(len(INVALID)))
def test_invalid_data_is_rejected(message, source):
    with pytest.raises(InputError, match=f"^`dataset`.*{message}"):
        load_dataset(source, make_spaces())


def test_damaged_and_pickled_files_are_rejected(tmp_path):
    path = tmp_path / "logs.npz"
    np.savez(path, **make_arrays(obs=np.array([{"a": 1}] * 6)))
    with pytest.raises(InputError, match=r"obs must be an array of real numbers.*object"):
        load_dataset(path, make_spaces())
    np.savez(path, **make_arrays())
    content = path.read_bytes()
    path.write_bytes(content.replace(make_arrays()["reward"].tobytes(), bytes(24)))
    with pytest.raises(InputError, match="Bad CRC"):
        load_dataset(path, make_spaces())
    path.write_bytes(content[:500])
    with pytest.raises(InputError, match=r"must be a \.npz file"):
        load_dataset(path, make_spaces())


def test_oversized_file_is_rejected_from_its_headers(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "get_available_bytes", lambda: 10**9)
    with zipfile.ZipFile(tmp_path / "logs.npz", "w") as archive:
        for name, array in make_arrays().items():  # the headers, without any values
            header, shape = io.BytesIO(), (10**8, *array.shape[1:])
            fields = {"descr": array.dtype.str, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(header, fields)
            archive.writestr(f"{name}.npy", header.getvalue())
    with pytest.raises(InputError, match=r"100,000,000 rows need about 6\.0 GB .* 1\.0 GB is free"):
        load_dataset(tmp_path / "logs.npz", make_spaces())


def test_masks_are_checked_against_actions():
    mask, next_mask = np.ones((2, 6, 3), int)
    next_mask[5] = 0
    spaces, arrays = make_spaces(has_masks=True), make_arrays(action_mask=mask)
    with pytest.raises(InputError, match="next_action_mask is missing"):
        load_dataset(arrays, spaces)
    arrays["next_action_mask"] = next_mask
    transitions = load_dataset(arrays, spaces).transitions
    assert np.flatnonzero(transitions.terminated).tolist() == [2, 5]  # no legal action is left
    with pytest.raises(InputError, match=r"row 5, next_action_mask\[0\] is 0.*no illegal actions"):
        load_dataset(arrays, make_spaces())
    mask[3, 2] = 0
    with pytest.raises(InputError, match="row 3, action is 2, but it must be legal"):
        load_dataset(arrays, spaces)


def test_dict_observations_match_by_key(tmp_path):
    arrays, cell = make_arrays(), np.array([1, 2, 3, 1, 2, 3])
    spaces = make_spaces(gym_spaces.Dict(x=BOX, cell=gym_spaces.Discrete(3, start=1)))
    next_cell = np.array([2, 3, 9, 2, 3, 1])  # a terminal category may be out of range
    nested = {"obs": {"x": arrays.pop("obs"), "cell": cell}}
    nested["next_obs"] = {"cell": next_cell, "x": arrays.pop("next_obs")}
    flat = {f"{field}.{key}": x for field in nested for key, x in nested[field].items()}
    np.savez(tmp_path / "logs.npz", **arrays, **flat)
    dataset = load_dataset(tmp_path / "logs.npz", spaces)
    assert_same(dataset.transitions.obs, nested["obs"])
    assert dataset.digest == load_dataset(arrays | nested, spaces).digest
    assert list(infer_spaces(arrays | nested, ("x",)).observations.by_path) == [("cell",)]
    cell[4] = 0
    with pytest.raises(InputError, match=r"row 4, obs\.cell is 0, .* from 1 to 3"):
        load_dataset(arrays | nested, spaces)


def test_tuple_observations_and_joint_actions():
    spaces = make_spaces(
        gym_spaces.Tuple([gym_spaces.Discrete(4), gym_spaces.Discrete(2)]),
        gym_spaces.MultiDiscrete([2, 3], start=[0, -1]),
    )
    actions = [[0, -1], [0, 1], [1, -1], [1, 1], [0, 0], [1, 0]]
    transitions = load_dataset(make_arrays(action=actions), spaces).transitions
    assert transitions.action.tolist() == [0, 2, 3, 5, 1, 4]
    assert_same(transitions.obs, tuple(make_arrays()["obs"].T))


def test_scaled_pixels_are_rejected():
    spaces = make_spaces(gym_spaces.Box(0, 255, (2, 2, 3), np.uint8))
    images = np.full((6, 2, 2, 3), 0.5)
    with pytest.raises(InputError, match=r"row 0, obs\[0, 0, 0\] is 0.5, .* 0 to 255"):
        load_dataset(make_arrays(obs=images, next_obs=images), spaces)


def test_spaces_are_inferred_without_env():
    assert describe_spaces(infer_spaces(make_arrays())) == describe_spaces(make_spaces())
    assert infer_spaces(make_arrays(), action_counts=5).actions.size == 5
    cells = make_arrays(obs=[0, 1, 2, 0, 1, 2], next_obs=[1, 2, 3, 1, 2, 4])
    assert infer_spaces(cells).observations.leaf_specs.scalar_categories == range(5)
    with pytest.raises(InputError, match=r"they have .*gravity"):
        infer_spaces(make_arrays(), gravity=5)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        ([0, 1, 0, 9999, 1, 0], "row 3, action is 9999, but only 3 distinct"),
        ([1, -1, 1, 1, -1, 1], "row 1, action is -1, .* action_start"),
        (np.eye(2)[[0, 1, 0, 1, 1, 0]], "one-hot"),
    ],
)
def test_inference_rejects_actions_that_would_add_unlogged_ones(action, message):
    with pytest.raises(InputError, match=message):
        infer_spaces(make_arrays(action=action))


def test_observation_count_adds_unlogged_categories():
    cells = make_arrays(obs=[0, 1, 2, 0, 1, 2], next_obs=[1, 2, 3, 1, 2, 4])
    leaf = infer_spaces(cells, observation_count=16).observations.leaf_specs
    assert leaf.scalar_categories == range(16)


def test_integer_timestamp_is_rejected_unless_dropped():
    arrays, timestamps = make_arrays(), 1_700_000_000 + np.arange(6)
    arrays |= {name: {"x": arrays[name], "t": timestamps} for name in ("obs", "next_obs")}
    with pytest.raises(InputError, match=r"obs\.t has integers .* as float"):
        infer_spaces(arrays)
    assert list(infer_spaces(arrays, ("t",)).observations.by_path) == [("x",)]


def test_edited_arrays_override_recorded_spaces():
    recorded = make_spaces(gym_spaces.Box(-9, 9, (4,)), gym_spaces.Discrete(4))
    masks = dict.fromkeys(("action_mask", "next_action_mask"), np.ones((6, 4)))
    spaces = infer_spaces(make_arrays(spaces=json.dumps(describe_spaces(recorded)), **masks))
    expected = make_spaces(action_space=gym_spaces.Discrete(4), has_masks=True)
    assert describe_spaces(spaces) == describe_spaces(expected)


def test_object_arrays_of_numbers_are_converted():
    arrays = {name: array.astype(object) for name, array in make_arrays().items()}
    expected = load_dataset(make_arrays(), make_spaces())
    assert load_dataset(arrays, make_spaces()).digest == expected.digest


def test_description_of_spaces_survives_json():
    image = gym_spaces.Box(0, 255, (4, 20, 20), np.uint8)
    pair = gym_spaces.Tuple([gym_spaces.Discrete(4, start=2), gym_spaces.MultiBinary(3)])
    actions = gym_spaces.Tuple([gym_spaces.Discrete(2), gym_spaces.Discrete(3, start=-1)])
    description = describe_spaces(make_spaces(gym_spaces.Dict(a=image, b=pair), actions, True))
    spaces = parse_spaces(json.loads(json.dumps(description)))
    assert describe_spaces(spaces) == description
    assert list(spaces.observations.by_path) == [("a",), ("b", 0), ("b", 1)]
    assert spaces.actions.to_env_action(3) == (1, -1)


def test_split_keeps_episodes_whole():
    dataset = load_dataset(make_arrays(), make_spaces())
    assert sorted(rows.tolist() for rows in dataset.split_rows(0.1)) == [[0, 1, 2], [3, 4, 5]]
    assert [len(rows) for rows in dataset.split_rows(0)] == [6, 0]
    with pytest.raises(InputError, match="leaves none of the 2 episodes"):
        dataset.split_rows(0.9)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_minari_dataset_is_read_locally(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    monkeypatch.setattr(gymnasium, "make", pytest.fail)
    arrays = make_arrays()
    episodes = [
        EpisodeBuffer(
            observations=[*arrays["obs"][rows], arrays["next_obs"][rows][-1]],
            actions=list(arrays["action"][rows]),
            rewards=list(arrays["reward"][rows]),
            terminations=list(arrays["terminated"][rows]),
            truncations=[False] * 3,
        )
        for rows in (slice(3), slice(3, 6))
    ]
    created = minari.create_dataset_from_buffers(
        "test/logs-v0", episodes, observation_space=BOX, action_space=gym_spaces.Discrete(4)
    )
    expected = load_dataset(arrays, make_spaces()).digest
    assert load_dataset("test/logs-v0", make_spaces()).digest == expected
    assert load_dataset(created, make_spaces()).digest == expected
    assert infer_spaces(created).actions.size == 4  # declared, although the data takes only 3
    with pytest.raises(InputError, match="minari download test/other-v0"):
        load_dataset("test/other-v0", make_spaces())
    metadata_path = tmp_path / "test/logs-v0/data/metadata.json"
    metadata = json.loads(metadata_path.read_text())
    del metadata["action_space"]
    metadata_path.write_text(json.dumps(metadata))
    with pytest.raises(InputError, match="would run the environment"):
        load_dataset("test/logs-v0", make_spaces())

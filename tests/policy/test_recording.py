import numpy as np
import pytest
from tiny_envs import make_ring

from purejaxdqn import InputError, load_policy, record


class Alternator:
    """Takes action 1 in the first step of an episode, and 0 in the others."""

    def reset(self):
        self.action = 1

    def __call__(self, obs):
        action, self.action = self.action, 0
        return action


def test_function_is_reset_and_rows_are_in_order(tmp_path):
    recording = record(Alternator(), tmp_path / "logs.npz", env=make_ring(5, limit=3), steps=7)
    arrays = np.load(recording)
    assert arrays["obs"].argmax(axis=1).tolist() == [0, 1, 2, 0, 1, 2, 0]
    assert arrays["next_obs"].argmax(axis=1).tolist() == [1, 2, 3, 1, 2, 3, 1]
    assert arrays["action"].tolist() == [1, 0, 0, 1, 0, 0, 1]
    assert arrays["reward"].tolist() == [2, 1, 1, 2, 1, 1, 2]
    assert np.flatnonzero(arrays["truncated"]).tolist() == [2, 5, 6]
    assert not arrays["terminated"].any()
    assert recording.returns.tolist() == [4, 4]


def test_run_is_recorded_with_epsilon(finished, tmp_path):
    arrays = np.load(record(finished.folder, tmp_path / "logs.npz", steps=2_500, epsilon=0.4))
    is_greedy = load_policy(finished)(arrays["obs"]) == arrays["action"]
    assert is_greedy.mean() == pytest.approx(0.8, abs=0.04)  # five standard errors
    is_continued = (arrays["obs"][1:] == arrays["next_obs"][:-1]).all(axis=1)
    assert (is_continued != (arrays["terminated"] | arrays["truncated"])[:-1]).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"out": "logs.npz"}, "would overwrite"),
        ({"out": "logs.csv"}, r"must name a \.npz file"),
        ({"env": None}, "pass `env`"),
        ({"epsilon": 2}, "`epsilon` must be at most 1"),
        ({"steps": 10**9, "env": "Breakout-MinAtar"}, "rows need about"),
        ({"subject": 3}, "not 3"),
    ],
)
def test_invalid_argument_is_rejected(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "logs.npz").touch()
    with pytest.raises(InputError, match=message):
        record(**{"subject": "random", "out": "new.npz", "env": "CartPole-v1"} | arguments)

"""Gymnasium environments that are small enough to solve analytically, and settings for them."""

import os

import gymnasium
import numpy as np
from gymnasium import spaces

from purejaxdqn import Config

QUICK = Config(
    seeds=1,
    total_steps=1_200,
    hidden=(16,),
    lr=1e-2,
    gamma=0.5,
    buffer_size=1_200,
    batch_size=16,
    learning_starts=100,
    train_every=2,
    target_every=20,
    eps_decay_steps=600,
    log_every=301,  # in the middle of a round
    eval_every=600,
    eval_episodes=2,
)


class Walk(gymnasium.Env):
    """A walk on a line, whose action, -1, 0 or 1, is also its reward.

    The observation is (step count, a random number from the reset, position). It is always the same
    array object, modified in place. An episode terminates at step `terminate_at` and is
    truncated at step `truncate_at`; -1 disables either.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float64)
    action_space = spaces.Discrete(3, start=-1)

    def __init__(self, terminate_at=-1, truncate_at=7):
        self.terminate_at, self.truncate_at, self.obs = terminate_at, truncate_at, np.zeros(3)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.obs[:] = 0, self.sample_number(), 0
        return self.obs, {}

    def step(self, action):
        assert action in (-1, 0, 1)
        self.obs += 1, 0, action
        return (
            self.obs,
            action,
            self.obs[0] == self.terminate_at,
            self.obs[0] == self.truncate_at,
            {},
        )

    def sample_number(self):
        return self.np_random.random()


class Unseeded(Walk):
    """A `Walk` whose random number ignores the seed."""

    def sample_number(self):
        return np.random.default_rng().random()


class Fragile(Walk):
    """A `Walk` that fails at its 800th step, if `file` exists.

    If `how` is "raise", it raises. Otherwise `how` is a process id, and any other process exits.
    """

    def __init__(self, file, how="raise"):
        super().__init__()
        self.file, self.how, self.step_count = file, how, 0

    def step(self, action):
        self.step_count += 1
        if self.step_count == 800 and os.path.exists(self.file):
            if self.how == "raise":
                raise KeyError("out of stock")
            if os.getpid() != self.how:
                os._exit(7)
        return super().step(action)


class Doors(gymnasium.Env):
    """Episodes of two steps, with action masks in `info`. The reward is the action.

    In room r, only the actions r and r + 1 of four are legal. In room 2, none is.
    """

    observation_space = spaces.Discrete(3)
    action_space = spaces.Discrete(4)

    def reset(self, seed=None, options=None):
        self.room = 0
        return 0, {"action_mask": self.get_mask()}

    def step(self, action):
        assert self.get_mask()[action]
        self.room += 1
        return self.room, action, False, False, {"action_mask": self.get_mask()}

    def get_mask(self):
        return np.int8([[1, 1, 0, 0], [0, 1, 1, 0], [0, 0, 0, 0]][self.room])


class Panel(gymnasium.Env):
    """Has every kind of observation space, and a 2-D action with a mask for each dimension."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    action_space = spaces.MultiDiscrete([2, 3], start=[0, 5])

    def __init__(self, render_mode=None):
        self.render_mode = render_mode
        self.observation_space = spaces.Dict(
            [
                ("stock/kg", spaces.Box(0, 1_000, (2,))),
                ("camera", spaces.Box(0, 255, (5, 6, 3), np.uint8)),
                ("frames", spaces.Box(0, 255, (2, 17, 18), np.uint8)),
                ("lamps", spaces.MultiBinary(9)),
                (
                    "dials",
                    spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.Discrete(3, start=4)]),
                ),
            ]
        )

    def reset(self, seed=None, options=None):
        self.observation_space.seed(seed)
        self.step_count = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action) and action[1] != 7
        self.step_count += 1
        obs = dict(reversed(self.observation_space.sample().items()))
        return obs, 700.0 * (action.sum() == 7), self.step_count == 3, False, {}

    def action_masks(self):
        return [True, True, True, True, False]

    def render(self):
        return np.full((30, 40, 4), 80 * self.step_count + 9, np.uint8)


class FrameStack(gymnasium.Env):
    """Two RGB frames, of which the bright one is the rewarded action. Episodes have four steps."""

    observation_space = spaces.Box(0, 255, (2, 4, 5, 3), np.uint8)
    action_space = spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.sample_observation(), {}

    def step(self, action):
        self.step_count += 1
        reward = float(action == self.cue)
        return self.sample_observation(), reward, self.step_count == 4, False, {}

    def sample_observation(self):
        self.cue = int(self.np_random.integers(2))
        obs = np.zeros(self.observation_space.shape, np.uint8)
        obs[self.cue] = 200
        return obs


gymnasium.register("Walk-v0", Walk, max_episode_steps=5, kwargs={"truncate_at": -1})

"""Time one seed of SBX's or Stable-Baselines3's DQN, and print one JSON line.

usage, in the library's virtual environment:
    python baselines_dqn.py CONFIG_JSON sbx|stable_baselines3
"""

import importlib
import json
import sys
import time
from typing import Any

import gymnasium
import numpy as np
import torch
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecFrameStack

WARMUP_UPDATES = 20


class MinAtarEncoder(BaseFeaturesExtractor):
    """One 3 × 3 convolution and a ReLU, as purejaxdqn has for MinAtar."""

    def __init__(self, space: Any, filter_count: int) -> None:
        height, width, channel_count = space.shape
        super().__init__(space, (height - 2) * (width - 2) * filter_count)
        self.convolution = torch.nn.Conv2d(channel_count, filter_count, 3)

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        """Map (batch, height, width, channels) to (batch, features)."""
        return self.convolution(obs.permute(0, 3, 1, 2)).relu().flatten(1)


def make_vector_env(env_id: str, env_count: int) -> VecEnv:
    """Return `env_count` instances of the Gymnasium environment that matches `env_id`."""
    if env_id.startswith("ALE/"):
        importlib.import_module("ale_py")  # registers the games
        wrapper_options = {"noop_max": 0, "terminal_on_life_loss": False}
        envs = make_atari_env(
            env_id, env_count, env_kwargs={"frameskip": 1}, wrapper_kwargs=wrapper_options
        )
        return VecFrameStack(envs, 4)
    if env_id == "Breakout-MinAtar":
        importlib.import_module("minatar.gym").register_envs()
        env_id = "MinAtar/Breakout-v0"  # version 0 has all six actions, as in purejaxdqn
    return DummyVecEnv([lambda: gymnasium.make(env_id)] * env_count)


def make_model(library: Any, config: dict[str, Any]) -> Any:
    """Return `library.DQN` with the network, replay buffer and schedules of `config`."""
    is_atari = config["env"].startswith("ALE/")
    policy_options = {"net_arch": config["hidden"]}
    if config["env"] == "Breakout-MinAtar":
        policy_options["features_extractor_class"] = MinAtarEncoder
        policy_options["features_extractor_kwargs"] = {"filter_count": config["channels"]}
    if library.__name__ == "stable_baselines3":
        policy_options["optimizer_kwargs"] = {"fused": True}
        if is_atari:
            policy_options["net_arch"] = []  # its encoder already ends in the dense layer of 512
    return library.DQN(
        "CnnPolicy" if is_atari else "MlpPolicy",
        make_vector_env(config["env"], config["train_every"]),
        policy_kwargs=policy_options,
        train_freq=1,
        learning_rate=config["lr"],
        gamma=config["gamma"],
        n_steps=config["n_step"],
        buffer_size=config["buffer_size"],
        batch_size=config["batch_size"],
        learning_starts=config["learning_starts"],
        target_update_interval=config["target_every"],
        exploration_final_eps=config["eps_end"],
        exploration_fraction=config["eps_decay_steps"] / config["total_steps"],
        device="cpu",
        seed=0,
    )


def train_model(model: Any, step_count: int) -> int:
    """Train `model` for `step_count` steps, and return its number of updates since it was made."""
    model.learn(step_count, log_interval=None)  # writing the log would clear `name_to_value`
    return int(model.logger.name_to_value["train/n_updates"])


config, library = json.loads(sys.argv[1]), importlib.import_module(sys.argv[2])
model = make_model(library, config)
warmup_steps = config["learning_starts"] + WARMUP_UPDATES * config["train_every"]
start_time = time.perf_counter()
warmup_update_count = train_model(model, warmup_steps)  # SBX compiles here
ready_time = time.perf_counter()
total_update_count = train_model(model, config["total_steps"])
end_time = time.perf_counter()
replay_arrays = [x for x in vars(model.replay_buffer).values() if isinstance(x, np.ndarray)]
measurements = {
    "compile_s": ready_time - start_time,
    "train_s": end_time - ready_time,
    "env_steps": model.num_timesteps,
    "updates": total_update_count - warmup_update_count,
    "replay_bytes": sum(array.nbytes for array in replay_arrays),
    "version": library.__version__,
}
print(json.dumps(measurements))

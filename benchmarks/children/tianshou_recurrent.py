"""Time one seed of Tianshou's DQN with a recurrent network, and print one JSON line.

usage, in Tianshou's virtual environment: python tianshou_recurrent.py CONFIG_JSON
"""

import itertools
import json
import sys
import time
from importlib.metadata import version
from typing import Any

import gymnasium
import numpy as np
import torch
from tianshou.algorithm import DQN
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.optim import TorchOptimizerFactory
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.utils.torch_utils import policy_within_training_step

WARMUP_UPDATES = 5


def make_relu_layers(sizes: list[int]) -> torch.nn.Sequential:
    """Return a linear layer and a ReLU for each consecutive pair of `sizes`."""
    layers = torch.nn.Sequential()
    for pair in itertools.pairwise(sizes):
        layers.extend([torch.nn.Linear(*pair), torch.nn.ReLU()])
    return layers


class RecurrentQNetwork(torch.nn.Module):
    """ReLU layers around a GRU, and a head. Tianshou's own network has an LSTM and no burn-in."""

    def __init__(self, config: dict[str, Any], input_size: int, action_count: int) -> None:
        super().__init__()
        self.burn_in = config["burn_in"]
        split = max(len(config["hidden"]) - 1, 1)  # the number of layers before the GRU
        sizes_before = [input_size, *config["hidden"][:split]]
        sizes_after = [config["recurrent_size"], *config["hidden"][split:]]
        self.encoder = make_relu_layers(sizes_before)
        self.gru = torch.nn.GRU(sizes_before[-1], sizes_after[0])
        self.head = make_relu_layers(sizes_after)
        self.head.append(torch.nn.Linear(sizes_after[-1], action_count))

    def forward(self, obs: np.ndarray, state: Any = None, info: Any = None) -> tuple[Any, Any]:
        """Map (batch, features) or (batch, steps, features) to the last Q-values and the state."""
        x = torch.as_tensor(obs).reshape(len(obs), -1, obs.shape[-1]).transpose(0, 1)
        carry = None if state is None else state["carry"][None]
        if len(x) > self.burn_in > 0:
            with torch.no_grad():
                _, carry = self.gru(self.encoder(x[: self.burn_in]), carry)
            x = x[self.burn_in :]
        _, carry = self.gru(self.encoder(x), carry)
        return self.head(carry[0]), {"carry": carry[0].detach()}


def train_agent(config: dict[str, Any], step_count: int) -> dict[str, float]:
    """Train a new agent for `step_count` steps, and return its counts and `train_s`."""
    env_count = config["train_every"]
    envs = DummyVectorEnv([lambda: gymnasium.make(config["env"])] * env_count)
    action_space = envs.action_space[0]
    network = RecurrentQNetwork(config, envs.observation_space[0].shape[0], action_space.n)
    policy = DiscreteQLearningPolicy(model=network, action_space=action_space)
    algorithm = DQN(
        policy=policy,
        optim=TorchOptimizerFactory(torch.optim.Adam, lr=config["lr"], fused=True),
        gamma=config["gamma"],
        target_update_freq=config["target_every"] // config["train_every"],
        is_double=config["double"],
    )
    buffer = VectorReplayBuffer(
        config["buffer_size"], env_count, stack_num=config["burn_in"] + config["sequence_length"]
    )
    collector = Collector(
        algorithm, envs, buffer, exploration_noise=True, raise_on_nan_in_buffer=False
    )
    collector.reset()
    epsilon_schedule = [0, config["eps_decay_steps"]], [config["eps_start"], config["eps_end"]]
    update_count, start_time = 0, time.perf_counter()
    # The loop of Tianshou's trainer, without its statistics and logging.
    with policy_within_training_step(policy):
        while collector.collect_step < step_count:
            policy.set_eps_training(np.interp(collector.collect_step, *epsilon_schedule))
            collector.collect(n_step=env_count)
            if collector.collect_step > config["learning_starts"]:
                algorithm.update(buffer, config["batch_size"] // config["sequence_length"])
                update_count += 1
    seconds = time.perf_counter() - start_time
    return {"train_s": seconds, "env_steps": collector.collect_step, "updates": update_count}


config = json.loads(sys.argv[1])
start_time = time.perf_counter()
# Numba compiles the replay buffer's functions here.
train_agent(config, config["learning_starts"] + WARMUP_UPDATES * config["train_every"])
compile_seconds = time.perf_counter() - start_time
measurements = train_agent(config, config["total_steps"])
print(json.dumps(measurements | {"compile_s": compile_seconds, "version": version("tianshou")}))

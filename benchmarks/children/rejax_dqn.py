"""Time rejax's DQN on the settings of a purejaxdqn `Config`, and print one JSON line.

usage, in rejax's virtual environment: python rejax_dqn.py CONFIG_JSON [--score]
"""

import json
import sys
from importlib.metadata import version
from typing import Any

import flax.linen as nn
import jax
from rejax import DQN
from rejax.networks import DiscreteQNetwork, DuelingQNetwork, EpsilonGreedyPolicy
from timing import time_train_function


class ConvolutionalQNetwork(DiscreteQNetwork):
    """One 3 × 3 convolution before the dense layers, as purejaxdqn has for MinAtar."""

    @nn.compact
    def __call__(self, obs: jax.Array) -> jax.Array:
        return super().__call__(nn.relu(nn.Conv(config["channels"], (3, 3), padding="VALID")(obs)))


def make_agent(config: dict[str, Any]) -> DQN:
    """Return rejax's DQN with the network, replay buffer and number of updates of `config`."""
    agent = DQN.create(
        env=config["env"],
        total_timesteps=config["total_steps"],
        eval_freq=config["total_steps"],
        skip_initial_evaluation=True,
        # rejax updates once per step of all its environments.
        num_envs=config["train_every"],
        learning_rate=config["lr"],
        gamma=config["gamma"],
        buffer_size=config["buffer_size"],
        batch_size=config["batch_size"],
        # rejax updates once the step exceeds this, so subtract 1 for an equal update count.
        fill_buffer=config["learning_starts"] - 1,
        target_update_freq=config["target_every"],
        polyak=0.0,
        eps_start=config["eps_start"],
        eps_end=config["eps_end"],
        exploration_fraction=config["eps_decay_steps"] / config["total_steps"],
        ddqn=config["double"],
    )
    network_type = DuelingQNetwork if config["dueling"] else DiscreteQNetwork
    if "MinAtar" in config["env"]:
        network_type = ConvolutionalQNetwork
    network = EpsilonGreedyPolicy(network_type)(
        hidden_layer_sizes=tuple(config["hidden"]),
        activation=nn.relu,
        action_dim=agent.agent.action_dim,
    )
    return agent.replace(agent=network)


config = json.loads(sys.argv[1])
if config["precision"] != "tf32":  # TF32 is JAX's default on a GPU
    jax.config.update("jax_default_matmul_precision", "highest")
keys = jax.random.split(jax.random.PRNGKey(0), config["seeds"])
agent = make_agent(config)
train_without_evaluation = agent.replace(eval_callback=lambda *_: ()).train
(state, _), measurements = time_train_function(train_without_evaluation, keys)
if "--score" in sys.argv:
    evaluate = jax.jit(jax.vmap(lambda state, key: agent.eval_callback(agent, state, key)))
    _, returns = evaluate(state, keys)  # of shape (seeds, episodes)
    measurements["mean_return"] = float(returns.mean())
    measurements["return_std"] = float(returns.mean(axis=1).std())
counts = {"env_steps": int(state.global_step[0]), "updates": int(state.q_ts.step[0])}
print(json.dumps(measurements | counts | {"version": version("rejax")}))

"""Time memorax's recurrent DQN or PQN on the settings of a `Config`, and print one JSON line.

usage, in memorax's virtual environment: python memorax_recurrent.py CONFIG_JSON
"""

import json
import sys
from importlib.metadata import version
from typing import Any

import flashbax
import flax.linen as nn
import gymnax
import jax
import optax
from memorax.algorithms import DQN, PQN, DQNConfig, PQNConfig
from memorax.networks import MLP, RNN, FeatureExtractor, Network, heads
from timing import time_train_function


def make_agent_options(config: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments that DQN and PQN share, with the network of `config`."""
    env, env_params = gymnax.make(config["env"])
    normalizer = nn.LayerNorm if config["layer_norm"] else None
    split = max(len(config["hidden"]) - 1, 1)  # the number of layers before the GRU
    encoder = MLP(tuple(config["hidden"][:split]), normalizer=normalizer)
    decoder = MLP(tuple(config["hidden"][split:]), normalizer=normalizer)
    head = heads.DiscreteQNetwork(action_dim=env.action_space(env_params).n)
    network = Network(
        feature_extractor=FeatureExtractor(observation_extractor=encoder),
        torso=RNN(cell=nn.GRUCell(config["recurrent_size"])),  # `unroll` 2 and 4 are no faster
        head=nn.Sequential((decoder, head)),  # a tuple, because memorax hashes the network
    )
    epsilon = optax.linear_schedule(
        config["eps_start"], config["eps_end"], config["eps_decay_steps"]
    )
    return {
        "env": env,
        "env_params": env_params,
        "q_network": network,
        "optimizer": optax.adam(config["lr"]),
        "epsilon_schedule": epsilon,
    }


def make_dqn(config: dict[str, Any]) -> DQN:
    """Return memorax's DQN with the sequences and the number of updates of `config`."""
    assert not config["double"], "only memorax's R2D2 has double Q-learning, and it is prioritised"
    env_count = config["train_every"]
    sequence_count = config["batch_size"] // config["sequence_length"]
    step_count = config["burn_in"] + config["sequence_length"]
    # memorax's own episode buffer reads every stored `done` flag for each sample.
    buffer = flashbax.make_trajectory_buffer(
        add_batch_size=env_count,
        sample_batch_size=sequence_count,
        sample_sequence_length=step_count,
        period=1,
        min_length_time_axis=step_count,
        max_length_time_axis=config["buffer_size"] // env_count,
    )
    settings = DQNConfig(
        name="dqn",
        learning_rate=config["lr"],
        num_envs=env_count,
        num_eval_envs=1,
        buffer_size=config["buffer_size"],
        gamma=config["gamma"],
        tau=1.0,
        target_network_frequency=config["target_every"],
        batch_size=sequence_count,
        start_e=config["eps_start"],
        end_e=config["eps_end"],
        exploration_fraction=config["eps_decay_steps"] / config["total_steps"],
        learning_starts=config["learning_starts"],
        train_frequency=config["train_every"],
        burn_in_length=config["burn_in"],
    )
    return DQN(cfg=settings, buffer=buffer, **make_agent_options(config))


def make_pqn(config: dict[str, Any]) -> PQN:
    """Return memorax's PQN with the rollouts and minibatches of `config`."""
    settings = PQNConfig(
        name="pqn",
        num_envs=config["num_envs"],
        num_eval_envs=1,
        num_steps=config["rollout_steps"],
        gamma=config["gamma"],
        td_lambda=config["td_lambda"],
        num_minibatches=config["minibatches"],
        update_epochs=config["epochs"],
    )
    return PQN(cfg=settings, **make_agent_options(config))


config = json.loads(sys.argv[1])
agent = make_pqn(config) if config["pqn"] else make_dqn(config)
warmup_steps = 0 if config["pqn"] else config["learning_starts"]


def train(key: jax.Array) -> Any:
    """Return the final state only, so that XLA removes the log of all transitions."""
    key, state = agent.warmup(*agent.init(key), warmup_steps)
    _, state, _ = agent.train(key, state, config["total_steps"] - warmup_steps)
    return state


jax.config.update("jax_default_matmul_precision", "highest")  # a GPU's default is TF32
state, timing = time_train_function(train, jax.random.split(jax.random.key(0), config["seeds"]))
update_counts = optax.tree.get(state.optimizer_state, "count")
counts = {"env_steps": int(state.step[0]), "updates": int(update_counts[0])}
print(json.dumps(timing | counts | {"version": version("memorax")}))

"""Time rejax's PQN or IQN on the settings of a purejaxdqn `Config`, and print one JSON line.

usage, in rejax's virtual environment: python rejax_pqn_iqn.py CONFIG_JSON
"""

import json
import sys
from importlib.metadata import version
from typing import Any

import jax
from rejax import IQN, PQN
from timing import time_train_function

config = json.loads(sys.argv[1])
common_options = {
    "env": config["env"],
    "total_timesteps": config["total_steps"],
    "eval_freq": config["total_steps"],
    "skip_initial_evaluation": True,
    "learning_rate": config["lr"],
    "gamma": config["gamma"],
    "eps_start": config["eps_start"],
    "eps_end": config["eps_end"],
    "exploration_fraction": config["eps_decay_steps"] / config["total_steps"],
}


def make_pqn() -> Any:
    """Return rejax's PQN with the rollouts and minibatches of `config`."""
    assert config["hidden"] == [64, 64] and config["layer_norm"], "rejax's network is hard-coded"
    return PQN.create(
        num_envs=config["num_envs"],
        num_steps=config["rollout_steps"],
        num_epochs=config["epochs"],
        num_minibatches=config["minibatches"],
        td_lambda=config["td_lambda"],
        **common_options,
    )


def make_iqn() -> Any:
    """Return rejax's IQN with the network and replay buffer of `config`."""
    # rejax hard-codes a layer of 64 after the embedding of tau, and 32 taus to select an action.
    # Its embedding has as many cosines as the preceding layer has units.
    assert config["hidden"][-2:] == [64, 64] and config["atoms"] == 32
    return IQN.create(
        agent_kwargs={"hidden_layer_sizes": config["hidden"][:-1], "activation": "relu"},
        num_envs=config["train_every"],
        num_tau_samples=config["atoms"],
        num_tau_prime_samples=config["atoms"],
        buffer_size=config["buffer_size"],
        batch_size=config["batch_size"],
        fill_buffer=config["learning_starts"] - 1,
        target_update_freq=config["target_every"],
        **common_options,
    )


jax.config.update("jax_default_matmul_precision", "highest")  # a GPU's default is TF32
agent = (make_pqn() if config["pqn"] else make_iqn()).replace(eval_callback=lambda *_: ())
keys = jax.random.split(jax.random.PRNGKey(0), config["seeds"])
(state, _), timing = time_train_function(agent.train, keys)
counts = {"env_steps": int(state.global_step[0]), "updates": int(state.q_ts.step[0])}
print(json.dumps(timing | counts | {"version": version("rejax")}))

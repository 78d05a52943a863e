"""Time one seed of d3rlpy's `DiscreteCQL` on the file `dataset`, and print one JSON line.

usage, in d3rlpy's virtual environment:
    python d3rlpy_cql.py CONFIG_JSON

It calls `update` directly, which saves the logging of `fit`. d3rlpy's loss is that of `double` with
`huber`, and it compiles only for CUDA.
"""

import json
import sys
import time
from typing import Any

import d3rlpy
import numpy as np

WARMUP_UPDATES = 20


def load_buffer(path: str) -> Any:
    """Return the transitions of the `.npz` file at `path`, as d3rlpy's replay buffer."""
    with np.load(path) as arrays:
        columns = ("obs", "action", "reward", "terminated", "truncated")
        return d3rlpy.dataset.MDPDataset(*(arrays[name] for name in columns))


def make_model(config: dict[str, Any]) -> Any:
    """Return a `DiscreteCQL` with the network and the hyperparameters of `config`."""
    return d3rlpy.algos.DiscreteCQLConfig(
        encoder_factory=d3rlpy.models.VectorEncoderFactory(hidden_units=config["hidden"]),
        learning_rate=config["lr"],
        batch_size=config["batch_size"],
        gamma=config["gamma"],
        target_update_interval=config["target_every"],
        alpha=config["cql_alpha"],
    ).create(device="cpu:0")


def train_model(model: Any, buffer: Any, update_count: int) -> None:
    """Take `update_count` gradient steps on batches from `buffer`."""
    for _ in range(update_count):
        model.update(buffer.sample_transition_batch(model.batch_size))


config = json.loads(sys.argv[1])
start_time = time.perf_counter()
buffer, model = load_buffer(config["dataset"]), make_model(config)
model.build_with_dataset(buffer)
train_model(model, buffer, WARMUP_UPDATES)
ready_time = time.perf_counter()
train_model(model, buffer, config["total_steps"])
end_time = time.perf_counter()
update_count = model.grad_step - WARMUP_UPDATES
measurements = {
    "compile_s": ready_time - start_time,
    "train_s": end_time - ready_time,
    "env_steps": update_count,  # offline, a step is an update
    "updates": update_count,
    "version": d3rlpy.__version__,
}
print(json.dumps(measurements))

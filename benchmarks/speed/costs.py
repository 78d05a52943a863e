"""The arithmetic and the memory of a workload, computed from its shapes."""

import math

import jax

from purejaxdqn import Config
from purejaxdqn.algorithms.factory import make_algorithm
from purejaxdqn.algorithms.program import make_program
from purejaxdqn.algorithms.state import count_bytes
from purejaxdqn.config.encoders import Encoder


def count_multiply_adds(config: Config) -> float:
    """Return the multiply-adds of one observation's forward pass through `config`'s network."""
    program = make_program(config, checks_env=False, selects_backend=False)
    layers = program.param_shapes
    sizes = {name: layer["kernel"].size for name, layer in layers.items() if "kernel" in layer}
    total = sum(size for name, size in sizes.items() if "conv" not in name)
    if config.head == "iqn":
        # These layers run once for each tau. The embedding does so only in an update.
        last_hidden = sizes[f"hidden_{len(config.hidden) - 1}"]
        total += (config.atoms - 1) * (sizes["head"] + last_hidden + 0.6 * sizes["embedding"])
    shape = program.env.spec.get_input_shapes(1).shape[1:]
    for index, layer in enumerate(Encoder(config.encoder, config.channels).get_convolutions(shape)):
        shape = layer.get_output_size(
            *shape[:2]
        )  # the kernel is applied once for each output pixel
        total += math.prod(shape) * sizes[f"conv_{index}"]
    return total


def count_flops(config: Config, step_count: int, update_count: int) -> float:
    """Return the matmuls' FLOPs when each seed takes `step_count` steps and `update_count` updates.

    A backward pass counts as two forward passes. DQN takes one pass for a step, and four for a
    sampled transition, or five with double Q-learning. PQN takes two and three. A replayed sequence
    takes four for a trained step, whose successor is in the sequence, and two for a burn-in step.
    """
    sample_count = config.update_schedule.batch_size * update_count
    step_count = 0 if config.offline else step_count  # an offline agent never acts
    if config.pqn:
        pass_count = 2 * step_count + 3 * sample_count
    elif config.recurrent:
        burn_in_count = sample_count // config.sequence_length * config.burn_in
        pass_count = step_count + 4 * sample_count + 2 * burn_in_count
    else:
        pass_count = step_count + (5 if config.double else 4) * sample_count
    return 2 * count_multiply_adds(config) * pass_count * config.seeds


def count_replay_bytes(config: Config) -> int:
    """Return the size of one seed's replay buffer under `config`."""
    return count_bytes(jax.eval_shape(make_algorithm(config).agent.replay.init))

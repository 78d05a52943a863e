"""The length of a block: the rounds that one call of `Algorithm.advance` trains."""

import math
from typing import NamedTuple

import jax
import numpy as np

from purejaxdqn.algorithms.agent import Agent
from purejaxdqn.algorithms.exploration import NOISE_VECTORS_PER_UPDATE
from purejaxdqn.algorithms.state import State, count_bytes, count_elements
from purejaxdqn.config.update_schedule import UpdateSchedule

MAX_ROUNDS = 200
MAX_INPUT_BYTES = 2**19  # so that a block's precomputed inputs stay in a core's cache
MAX_MULTIPLY_ADDS = 2e10  # a block cannot be interrupted, and these take a core under a second


class Blocks(NamedTuple):
    """The division of training into calls of `Algorithm.advance`."""

    schedule: UpdateSchedule
    round_count: int  # in each block
    blocks_per_interval: int = 1  # enough for the longest logging interval

    def get_end_step(self, start_step: int) -> int:
        """Return the step that a whole block reaches from `start_step`."""
        round_length = self.schedule.round_length
        end_step = (start_step // round_length + self.round_count) * round_length
        return end_step + -end_step % self.schedule.num_envs


def make_blocks(agent: Agent, state_shapes: State, log_steps: np.ndarray | None) -> Blocks:
    """Return the longest blocks within the limits above.

    Args:
        agent: the source of the schedule and of the cost of a round.
        state_shapes: the shapes of one seed's state.
        log_steps: if not None, the blocks are shortened to divide the longest interval between
            these steps evenly. That suits an accelerator, which cannot skip inactive rounds.
    """
    schedule = agent.schedule
    transition_count = schedule.batch_size * schedule.max_updates
    pass_count = agent.q_function.head.count_passes(schedule.round_length, transition_count)
    limits = (
        MAX_ROUNDS,
        MAX_INPUT_BYTES / estimate_round_input_bytes(agent, state_shapes),
        MAX_MULTIPLY_ADDS / (count_elements(state_shapes.learner.online) * pass_count),
    )
    max_rounds = max(1, int(min(limits)))
    if log_steps is None:
        return Blocks(schedule, max_rounds)
    # A round's end is rounded up to a multiple of `num_envs`, so subtract that many steps.
    last_rounds = (log_steps - schedule.num_envs) // schedule.round_length
    first_rounds = np.insert(log_steps[:-1], 0, 0) // schedule.round_length
    rounds_per_interval = int((last_rounds - first_rounds).max()) + 1
    block_count = math.ceil(rounds_per_interval / max_rounds)
    return Blocks(schedule, math.ceil(rounds_per_interval / block_count), block_count)


def estimate_round_input_bytes(agent: Agent, state_shapes: State) -> int:
    """Return the approximate size of one `RoundInputs` of `agent`, from one seed's shapes."""
    schedule, head = agent.schedule, agent.q_function.head
    sample_bytes = 4 * agent.exploration.get_sample_size(state_shapes.learner.online)
    taus = jax.eval_shape(lambda: head.sample_taus(jax.random.key(0), schedule.batch_size))
    step_bytes = count_bytes(state_shapes.actors.episode) + sample_bytes * schedule.num_envs
    noise_bytes = NOISE_VECTORS_PER_UPDATE * sample_bytes + count_bytes(taus)
    update_bytes = 4 * schedule.batch_size + noise_bytes
    return step_bytes * schedule.max_steps_per_env + update_bytes * schedule.max_updates

"""Experience collection: the environment steps of one round, with fixed parameters."""

import functools

import jax
import jax.numpy as jnp
import optax
from jax import Array

from purejaxdqn.algorithms.agent import Agent
from purejaxdqn.algorithms.inputs import RoundInputs, StepInputs
from purejaxdqn.algorithms.state import Actor, EpisodeSums, State
from purejaxdqn.envs.base import Env, Transition
from purejaxdqn.envs.frame_stack import stack_transition
from purejaxdqn.networks.q_network import Params
from purejaxdqn.ops.gru import reset_carry
from purejaxdqn.ops.scans import scan_steps


def collect_experience(agent: Agent, state: State, inputs: RoundInputs) -> State:
    """Take a round's steps in every environment, and add the transitions to the replay buffer.

    Args:
        agent: the source of the environment, the exploration and the replay buffer.
        state: one seed's state, whose online parameters select the actions.
        inputs: the inputs of one round.

    Returns:
        `state` with new `actors` and `replay`. An inactive step changes neither.
    """
    env = agent.env
    select_actions = functools.partial(_select_actions, agent, state.learner.online)
    step_each_actor = jax.vmap(functools.partial(_step_actor, env))

    def select_then_step(actors: Actor, steps: StepInputs) -> tuple[Actor, Transition]:
        return step_each_actor(*select_actions(actors, steps), steps)

    def step_then_select(actors: Actor, steps: StepInputs) -> tuple[Actor, Transition]:
        """Also begin the next step, so that an emulator computes it while the agent learns."""
        actors, transitions = step_each_actor(actors, actors.next_action, steps)
        actors, actions = select_actions(actors, steps)
        actions = jnp.where(steps.is_active, actions, actors.next_action)
        episodes = jax.vmap(env.lifecycle.begin_step)(actors.episode, actions, steps.is_active)
        return actors._replace(episode=episodes, next_action=actions), transitions

    step_actors = step_then_select if env.spec.steps_ahead else select_then_step
    actors, transitions = scan_steps(
        step_actors, state.actors, inputs.steps, env.spec.has_short_step
    )
    transitions = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), transitions)
    replay = agent.replay.add(state.replay, transitions, inputs.write_indices)
    return state._replace(actors=actors, replay=replay)


def _select_actions(
    agent: Agent, params: Params, actors: Actor, steps: StepInputs
) -> tuple[Actor, Array]:
    """Return `actors` after they observe their environments, and their exploratory actions."""
    q_function, episodes = agent.q_function, actors.episode
    is_first = episodes.length == 0
    q_inputs, policy_state = q_function.observe(params, actors.policy_state, episodes.obs, is_first)
    member = optax.tree.where(is_first, steps.member, actors.member)
    compute_q = functools.partial(q_function.compute_q, members=member)
    actions = agent.exploration.select_actions(
        compute_q, params, q_inputs, steps.exploration_sample, episodes.mask
    )
    carry = jax.tree.map(lambda x: reset_carry(x, is_first), actors.policy_state.carry)
    updated = {"policy_state": policy_state, "previous_carry": carry, "member": member}
    current = {name: getattr(actors, name) for name in updated}
    updated = jax.vmap(optax.tree.where)(steps.is_active, updated, current)
    return actors._replace(**updated), actions


def _step_actor(
    env: Env, actor: Actor, action: Array, step: StepInputs
) -> tuple[Actor, Transition]:
    """Take `action` in one environment, reset it if its episode ends, and return what to store."""
    episode, transition = env.step(step.env_key, actor.episode, action, step.is_active)
    episode_sums = jnp.array(EpisodeSums(1, episode.total_reward, episode.length), jnp.float32)
    if transition.info is not None:
        episode_sums = jnp.concatenate([episode_sums, transition.info])
    new_episode = env.auto_reset(actor.episode, episode, transition, step.reset_episode)
    out_of_space = env.spec.update_out_of_space(actor.out_of_space, transition)
    next_actor = optax.tree.where(
        transition.done,
        actor._replace(
            episode=new_episode, sums=actor.sums + episode_sums, out_of_space=out_of_space
        ),
        actor._replace(episode=episode, out_of_space=out_of_space),
    )
    transition = transition._replace(info=None, carry=actor.previous_carry)
    transition = stack_transition(actor.policy_state.frames, transition)
    return optax.tree.where(step.is_active, next_actor, actor), transition

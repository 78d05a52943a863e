"""Assign the seeds of one or more runs to groups, and gather the groups' states by run."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from purejaxdqn.algorithms.program import Program, Trained
from purejaxdqn.config.hyper import Hyper
from purejaxdqn.config.settings import Config
from purejaxdqn.networks.q_network import Params
from purejaxdqn.runtime import cluster
from purejaxdqn.runtime.compilation import stack_trees
from purejaxdqn.runtime.layout import Layout
from purejaxdqn.runtime.snapshots import INITIAL_BUDGET_SECONDS, Snapshot
from purejaxdqn.runtime.trainer import Trainer
from purejaxdqn.storage.history import History


class ScheduledRun(NamedTuple):
    """One run's inputs. The state and the parameters have a leading axis of seeds."""

    config: Config
    history: History  # the scheduler fills it in
    checkpoint_state: Any = None  # if the run resumes
    initial_params: Params | None = None  # if it starts from `init_from`


@dataclasses.dataclass
class Group:
    """Seeds that train in one compiled call, and are therefore at the same step.

    Attributes:
        id: identifies the group to `trainer`.
        trainer: holds the group's state, in which padding may follow the members.
        run_indices: each member's run, shape (members,).
        seeds: each member's index in its run, shape (members,).
        step: as in `SliceResult`.
        snapshot: kept only if the run saves checkpoints and its environment steps in Python.
        is_lost: whether `trainer` has lost the state, after a failed or abandoned call.
    """

    id: int
    trainer: Trainer
    run_indices: np.ndarray
    seeds: np.ndarray
    step: int
    snapshot: Snapshot | None
    is_lost: bool = False

    def iterate_runs(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the index of each run in this group, and the indices of its members."""
        for run_index in np.unique(self.run_indices):
            yield int(run_index), np.flatnonzero(self.run_indices == run_index)


class GroupSet:
    """The groups that hold this process's seeds. Iterating yields each `Group`.

    The constructor initialises or restores every group. The runs must have equal numbers of seeds.

    Attributes:
        max_initial_step: the highest step among the states at the start.
    """

    def __init__(
        self,
        program: Program,
        layout: Layout,
        runs: list[ScheduledRun],
        trainers: list[Trainer],
        keeps_snapshots: bool,
    ) -> None:
        self._program, self._layout, self._trainers = program, layout, trainers
        self._keeps_snapshots = keeps_snapshots
        self._seed_count = program.config.seeds
        self._histories = [run.history for run in runs]
        self._hypers = stack_trees([Hyper.of(run.config) for run in runs])
        self._groups: list[Group] = []
        self._group_ids = itertools.count()
        self._checkpoint_buffers: dict[int, Any] = {}  # by run index

        # Both have the shape (runs, seeds). They differ where a measurement is pending.
        measured_steps = np.stack([history.seed_steps for history in self._histories])
        state_steps = np.stack([self._get_state_steps(run) for run in runs])
        is_local = np.zeros(self._seed_count, bool)
        is_local[cluster.get_local_seeds()] = True
        self.max_initial_step = int(state_steps[:, is_local].max(initial=0))
        step_pairs = set(zip(measured_steps.flat, state_steps.flat, strict=True))
        for measured_step, state_step in sorted(step_pairs):
            is_member = is_local & (measured_steps == measured_step) & (state_steps == state_step)
            for group in self._create_groups(np.argwhere(is_member), int(measured_step)):
                self._load_group(group, runs, state_step)

    def __iter__(self) -> Iterator[Group]:
        return iter(self._groups)

    @property
    def is_fragmented(self) -> bool:
        """Whether fewer groups could hold the seeds, as after a checkpoint from other hardware."""
        member_count = sum(len(group.seeds) for group in self._groups)
        return len(self._groups) > math.ceil(member_count / self._layout.group_size)

    def repack(self, states: dict[tuple[int, int], Any], step: int) -> None:
        """Replace all groups with full ones at `step`, from the `states` of `remove_states`."""
        self._groups = []
        for group in self._create_groups(np.array(sorted(states)), step):
            members = zip(self._pad(group.run_indices), self._pad(group.seeds), strict=True)
            state = stack_trees([states[member] for member in members])
            group.trainer.restore_group(group.id, self._get_hyper(group), state)

    def remove_states(self, group: Group) -> dict[tuple[int, int], Any]:
        """Remove `group` from its trainer. Return each member's state, by (run index, seed)."""
        state = group.trainer.remove_group(group.id)
        members = zip(group.run_indices, group.seeds, strict=True)
        return {member: _index_tree(state, index) for index, member in enumerate(members)}

    def gather_checkpoint_state(self, run_index: int, barrier_step: int | None = None) -> Any:
        """Return a copy of the state of every seed of a run, which the next call overwrites.

        This is a collective. Only the leader's result includes the other processes' seeds.
        A seed at `barrier_step` has its state from before the measurement there.
        """
        # Reuse the host buffer: page faults on a new allocation dominate the copy.
        if run_index not in self._checkpoint_buffers:
            self._checkpoint_buffers[run_index] = self._allocate_state(with_replay=True)
        state = self._checkpoint_buffers[run_index]
        self._gather_state(
            run_index,
            state,
            with_replay=True,
            should_receive=cluster.is_leader(),
            barrier_step=barrier_step,
        )
        return state

    def gather_result(self, run_index: int) -> Trained:
        """Return the result of every seed of a finished run. This is a collective."""
        state = self._allocate_state(with_replay=False)
        self._gather_state(run_index, state, with_replay=False, should_receive=True)
        hyper = _index_tree(self._hypers, run_index)
        return self._program.get_result(hyper, state, self._histories[run_index].metrics)

    def release_buffers(self) -> None:
        """Free the buffers of `gather_checkpoint_state`."""
        self._checkpoint_buffers.clear()

    def _get_state_steps(self, run: ScheduledRun) -> np.ndarray:
        if run.checkpoint_state is None:
            return run.history.seed_steps
        return np.asarray(self._program.get_step(run.checkpoint_state))

    def _create_groups(self, members: np.ndarray, step: int) -> list[Group]:
        """Divide `members`, rows of (run index, seed), into new groups that have no state yet."""
        size = self._layout.group_size
        total_seed_count = self._seed_count * len(self._histories)
        snapshot_budget = (
            INITIAL_BUDGET_SECONDS * self._layout.worker_count * size / total_seed_count
        )
        groups = []
        for start in range(0, len(members), size):
            run_indices, seeds = members[start : start + size].T
            group_id = next(self._group_ids)
            trainer = self._trainers[group_id % len(self._trainers)]
            snapshot = Snapshot(snapshot_budget) if self._keeps_snapshots else None
            groups.append(Group(group_id, trainer, run_indices, seeds, step, snapshot))
        self._groups += groups
        return groups

    def _load_group(self, group: Group, runs: list[ScheduledRun], state_step: int) -> None:
        """Give the trainer of `group` its state, from the checkpoints or newly initialised."""
        member_runs = [runs[index] for index in self._pad(group.run_indices)]
        seeds, hyper = self._pad(group.seeds), self._get_hyper(group)
        # With `init_from`, restore even step 0: the source run may have been deleted since.
        has_checkpoints = all(run.checkpoint_state is not None for run in member_runs)
        if state_step > 0 or (self._program.config.init_from and has_checkpoints):
            states = [
                _index_tree(run.checkpoint_state, seed)
                for run, seed in zip(member_runs, seeds, strict=True)
            ]
            group.trainer.restore_group(group.id, hyper, stack_trees(states))
            return
        base_seeds = np.array([run.config.seed for run in member_runs], np.uint32)
        # The runs share `init_from`, but only those without a checkpoint have loaded it.
        params = next((run.initial_params for run in runs if run.initial_params), None)
        params = _index_tree(params, seeds)
        group.trainer.init_group(group.id, hyper, base_seeds, seeds.astype(np.uint32), params)

    def _pad(self, values: np.ndarray) -> np.ndarray:
        """Repeat a group's `values` up to the size that the program is compiled for."""
        return np.resize(values, self._layout.group_size)

    def _get_hyper(self, group: Group) -> Hyper:
        return _index_tree(self._hypers, self._pad(group.run_indices))

    def _allocate_state(self, with_replay: bool) -> Any:
        shapes = self._program.checkpoint_shapes
        if not with_replay:
            shapes = self._program.replace_replay(shapes, None)
        return jax.tree.map(lambda x: np.empty((self._seed_count, *x.shape), x.dtype), shapes)

    def _gather_state(
        self,
        run_index: int,
        output: Any,
        with_replay: bool,
        should_receive: bool,
        barrier_step: int | None = None,
    ) -> None:
        """Copy the state of each seed of a run into `output`, from `_allocate_state`."""
        output_leaves = jax.tree.leaves(output)
        for group in self._groups:
            indices = np.flatnonzero(group.run_indices == run_index)
            if not indices.size:
                continue
            if group.is_lost and group.snapshot:
                state = group.snapshot.state
            else:
                state = group.trainer.get_state(group.id, with_replay, group.step == barrier_step)
            for output_leaf, leaf in zip(output_leaves, jax.tree.leaves(state), strict=True):
                for index in indices:  # indexing by an array would make a temporary copy
                    output_leaf[group.seeds[index]] = leaf[index]
        for output_leaf in output_leaves:
            cluster.gather_seeds(output_leaf, should_receive)


def _index_tree(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda x: np.asarray(x)[index], tree)

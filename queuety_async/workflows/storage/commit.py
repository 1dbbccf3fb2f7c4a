"""Put moves together as the document that `queuety.commit_moves` and `queuety.create_runs` take."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import msgspec
from msgspec import UNSET
from msgspec.structs import astuple

from queuety_async.jobs.options import Spec
from queuety_async.jobs.outcome import Outcome
from queuety_async.values import codec
from queuety_async.workflows.engine.effects import AwaitRuns, CreateTree, Effect, HistoryEntry, StartChildren
from queuety_async.workflows.engine.move import Move

MOST_WOKEN_CHILDREN = 500
"""How many new children a commit hands back to be moved. Workers find the others among the due runs."""

_job_id_of = attrgetter("job_id")


class RunChange(msgspec.Struct, omit_defaults=True, gc=False):
    """`queuety.run_change`: the new values of a run's row."""

    id: int | None
    revision: int
    """The revision that the move was decided from."""
    status: str
    progress: str
    step_name: str | None = None
    state: str | None = None
    """`None` if it has not changed."""
    result: str | None = None
    error: str | None = None
    has_ended: bool = False
    is_overdue: bool = False
    """Whether the move knew that the deadline had passed."""
    keeps_timer: bool = False
    wake_in: float | None = None
    sets_deadline: bool = False
    deadline_in: float | None = None
    trees: list[int] | None = None


class MoveCause(msgspec.Struct, omit_defaults=True, gc=False):
    """`queuety.move_cause`: a job that a move comes from, and the claim that it must still be under."""

    move: int
    job_id: int
    claim: int
    is_completed: bool = False
    result: str | None = None
    other_outcome: str | None = None
    """An `Outcome` as JSON, if it has ended in another way. A job with neither goes on running."""


class RunJob(msgspec.Struct, gc=False):
    """`queuety.run_job`: a job that a move adds."""

    spec: int
    payload: str
    move: int
    epoch: int
    index: int | None


class TreeUse(msgspec.Struct, gc=False):
    """What a move adds to the counters of the trees that its run is in."""

    move: int
    trees: list[int]
    cost_units: int
    held_units: int
    workflows: int
    is_cleanup: bool
    """The calls of a cancelled body are counted, but no limit on cost refuses them."""


class MovesDocument(msgspec.Struct, omit_defaults=True):
    """`queuety.moves`: those that commit together, with like parts in one list for one statement to store.

    A part's `move` is the place of its run in `runs`, from 1.
    """

    runs: list[RunChange] = []
    causes: list[MoveCause] = []
    entries: list[HistoryEntry] = []
    specs: list[Spec] = []
    jobs: list[RunJob] = []
    ended: list[int] = []
    """The moves whose runs have a final status."""
    tree_uses: list[TreeUse] = []
    effects: list[Effect] = []
    due_in: float | None = None
    """Seconds until the first thing that workers must be told to look for."""

    @property
    def may_add_jobs(self) -> bool:
        """Whether a job may become pending when these moves are stored."""
        return bool(self.jobs or self.effects) or any(cause.other_outcome for cause in self.causes)

    def as_row(self) -> tuple[tuple[Any, ...], int]:
        """For asyncpg, with about the bytes that it takes. Other drivers send the document as JSON.

        PostgreSQL would spend a fifth of a step's time on reading that JSON.
        """
        specs, tree_uses, effects = (
            codec.dump(parts) if parts else None for parts in (self.specs, self.tree_uses, self.effects)
        )
        runs, causes, entries, jobs = (
            list(map(astuple, parts)) or None for parts in (self.runs, self.causes, self.entries, self.jobs)
        )
        texts = [effects, *[run.state for run in self.runs], *[run.result for run in self.runs]]
        texts += [cause.result for cause in self.causes] + [entry.patch for entry in self.entries]
        texts += [job.payload for job in self.jobs]
        row = runs, causes, entries, specs, jobs, self.ended or None, tree_uses, effects, self.due_in
        return row, sum(map(len, filter(None, texts)))


def is_idle(move: Move) -> bool:
    """Whether there is nothing to commit."""
    return not (
        move.entries or move.outcomes or move.effects or move.jobs or move.changes_timers or move.reply
    )


def document(moves: Sequence[Move]) -> MovesDocument:
    """Moves of stored runs must be in the order of their ids."""
    result = MovesDocument()
    specs: dict[Spec, int] = {}
    for number, move in enumerate(moves, 1):
        result.runs.append(change := _run_change(move))
        if move.running_job is not None:
            result.causes.append(MoveCause(number, *move.running_job))
        for outcome in move.outcomes:
            result.causes.append(_cause(number, outcome))
        for entry in move.entries:
            entry.move = number
        result.entries += move.entries
        for job in move.jobs:
            spec_number = specs.setdefault(job.spec, len(specs) + 1)
            result.jobs.append(RunJob(spec_number, job.payload, number, job.epoch, job.index))
        if change.has_ended:
            result.ended.append(number)
        if move.run.trees or change.trees:
            _add_tree_use(result, move, number)
        for effect in move.effects:
            effect.move = number
            result.effects.append(effect)
            if _leaves_work_for_maintenance(effect):
                result.due_in = 0
        for seconds in (change.wake_in, change.deadline_in):
            if seconds is not None and (result.due_in is None or seconds < result.due_in):
                result.due_in = seconds
    result.specs = list(specs)
    result.causes.sort(key=_job_id_of)
    return result


def _cause(move: int, outcome: Outcome) -> MoveCause:
    if outcome.status == "completed":
        return MoveCause(move, outcome.id, outcome.claim, True, outcome.result)
    return MoveCause(move, outcome.id, outcome.claim, other_outcome=codec.dump(outcome))


def _run_change(move: Move) -> RunChange:
    run, progress = move.run, move.progress
    change = RunChange(
        run.id,
        run.revision,
        move.status,
        codec.dump(progress),
        step_name=move.step_name,
        state=move.new_state,
        result=move.result,
        error=progress.error,
        has_ended=progress.outcome is not None,
        is_overdue=run.facts.is_overdue,
    )
    if move.wake_in is UNSET:
        change.keeps_timer = True
    else:
        change.wake_in = move.wake_in
    if move.deadline_in is not UNSET:
        change.sets_deadline, change.deadline_in = True, move.deadline_in
    if move.guardrails.new_tree is not None:
        change.trees = [tree.id for tree in move.guardrails.trees]
    return change


def _add_tree_use(result: MovesDocument, move: Move, number: int) -> None:
    guardrails, progress = move.guardrails, move.progress
    added = guardrails.added_cost_units, guardrails.added_held_units, guardrails.new_descendants
    if move.run.trees and any(added):
        is_cleanup = progress.body is not None and progress.body.cleanup_limit is not None
        result.tree_uses.append(TreeUse(number, move.run.trees, *added, is_cleanup))
    if (tree := guardrails.new_tree) is not None:
        tree = msgspec.structs.replace(
            tree,
            cost_units=progress.cost_units,
            held_units=progress.held_units,
            workflows=tree.workflows + guardrails.new_descendants,
        )
        result.effects.append(CreateTree(tree, move=number))


def _leaves_work_for_maintenance(effect: Effect) -> bool:
    """A wait for runs that already exist must be checked by `queuety.arm_waits`."""
    if isinstance(effect, StartChildren):
        return effect.first_move is None and len(effect.ids) > MOST_WOKEN_CHILDREN
    return isinstance(effect, AwaitRuns) and not effect.will_move

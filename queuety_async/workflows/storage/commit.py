"""Put moves together as the document that `queuety.commit_moves` and `queuety.create_runs` take."""

from collections.abc import Sequence
from operator import attrgetter

import msgspec
from msgspec import UNSET

from queuety_async.jobs.options import Spec
from queuety_async.jobs.outcome import Outcome
from queuety_async.values import codec
from queuety_async.workflows.engine.effects import AwaitRuns, CreateTree, Effect, HistoryEntry, StartChildren
from queuety_async.workflows.engine.move import Move

MOST_WOKEN_CHILDREN = 500
"""How many new children a commit hands back to be moved. Workers find the others among the due runs."""

_id_of = attrgetter("id")


class RunChange(msgspec.Struct, omit_defaults=True, gc=False):
    """The new values of a run's row, as `queuety.run_change` reads them."""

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
    job_ids: list[int] | None = None
    """The jobs that it comes from, in order. `claims` has the claim that each must still be under."""
    claims: list[int] | None = None


class RunJob(msgspec.Struct, gc=False):
    """A job for `queuety.add_jobs`."""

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


class MovesDocument(msgspec.Struct, omit_defaults=True):
    """Moves that commit together. Like parts are listed together, so that one statement stores them all.

    A part's `move` is the place of its run in `runs`, from 1.
    """

    runs: list[RunChange] = []
    outcomes: list[Outcome] = []
    entries: list[HistoryEntry] = []
    specs: list[Spec] = []
    jobs: list[RunJob] = []
    ended: list[int] = []
    """The moves whose runs have a final status."""
    tree_uses: list[TreeUse] = []
    effects: list[Effect] = []
    due_in: float | None = None
    """Seconds until the first thing that workers must be told to look for."""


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
        result.outcomes += move.outcomes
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
    result.outcomes.sort(key=_id_of)
    return result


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
    if move.running_job is not None:
        claims = sorted([move.running_job, *((outcome.id, outcome.claim) for outcome in move.outcomes)])
        change.job_ids, change.claims = [id for id, _ in claims], [claim for _, claim in claims]
    elif move.outcomes:
        move.outcomes.sort(key=_id_of)
        change.job_ids, change.claims = [], []
        for outcome in move.outcomes:
            change.job_ids.append(outcome.id)
            change.claims.append(outcome.claim)
    return change


def _add_tree_use(result: MovesDocument, move: Move, number: int) -> None:
    guardrails, progress = move.guardrails, move.progress
    added = guardrails.added_cost_units, guardrails.added_held_units, guardrails.new_descendants
    if move.run.trees and any(added):
        result.tree_uses.append(TreeUse(number, move.run.trees, *added))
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

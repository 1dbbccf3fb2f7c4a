"""Write moves as the document that `queuety.commit_moves` and `queuety.create_runs` take."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import msgspec

from queuety_async.jobs.options import Spec
from queuety_async.values import codec
from queuety_async.workflows.engine.effects import AwaitRuns, Effect, PlantTree, StartChildren
from queuety_async.workflows.engine.move import Move

_id_of = attrgetter("id")


class RunChange(msgspec.Struct, omit_defaults=True, gc=False):
    """`queuety.run_change`, and what a new run has besides."""

    id: int
    revision: int
    status: str
    progress: str
    step_name: str | None = None
    state: str | None = None
    result: str | None = None
    error: str | None = None
    has_ended: bool = False
    is_overdue: bool = False
    wake_in: float | None = None
    deadline_in: float | None = None
    trees: list[int] | None = None
    job_ids: list[int] | None = None
    claims: list[int] | None = None
    definition: str | None = None
    initial_state: str | None = None
    idempotency_key: str | None = None
    tags: dict[str, str] | None = None
    trace: str | None = None
    parent_id: int | None = None
    root_id: int | None = None


def is_idle(move: Move) -> bool:
    """Whether there is nothing to commit."""
    return (
        not (move.entries or move.outcomes or move.effects or move.jobs)
        and move.wake_in is None
        and move.deadline_in is None
    )


def document(moves: Sequence[Move]) -> dict[str, Any]:
    """Moves of stored runs must be in the order of their ids."""
    runs, outcomes, entries, jobs, ended, tree_uses, timers = [], [], [], [], [], [], []
    rare: list[Effect] = []
    specs: dict[Spec, int] = {}
    for number, move in enumerate(moves, 1):
        run, progress = move.run, move.progress
        change = RunChange(
            run.id, run.revision, move.status, codec.dump(progress), move.step_name, move.new_state,
            move.result, progress.error, progress.outcome is not None, run.facts.is_overdue, move.wake_in,
            move.deadline_in,
        )  # fmt: skip
        runs.append(change)
        if move.outcomes:
            move.outcomes.sort(key=_id_of)
            change.job_ids, change.claims = [], []
            for outcome in move.outcomes:
                outcome.move = number
                change.job_ids.append(outcome.id)
                change.claims.append(outcome.claim)
            outcomes += move.outcomes
        for entry in move.entries:
            entry.move = number
        entries += move.entries
        for spec, payload, epoch, index in move.jobs:
            jobs.append((specs.setdefault(spec, len(specs) + 1), payload, number, epoch, index))
        if progress.outcome is not None:
            ended.append(number)
        if run.trees and (move.new_descendants or any(move.cost_change)):
            cost, held = move.cost_change
            tree_uses.append(
                {
                    "move": number,
                    "trees": run.trees,
                    "cost": cost,
                    "held": held,
                    "workflows": move.new_descendants,
                }
            )
        if move.planted is not None:
            change.trees = [tree.id for tree in move.trees]
            use = {
                "cost_units": progress.cost_units,
                "held_units": progress.held_units,
                "workflows": move.planted.workflows + move.new_descendants,
            }
            rare.append(PlantTree(msgspec.structs.replace(move.planted, **use), move=number))
        for effect in move.effects:
            effect.move = number
            rare.append(effect)
            if (isinstance(effect, AwaitRuns) and not effect.are_new) or (
                type(effect) is StartChildren and len(effect.ids) > 500
            ):
                timers.append(0.0)
        if move.wake_in is not None and move.wake_in >= 0:
            timers.append(move.wake_in)
        if move.deadline_in is not None and move.deadline_in >= 0:
            timers.append(move.deadline_in)
    outcomes.sort(key=_id_of)
    parts = {
        "outcomes": outcomes,
        "entries": entries,
        "specs": list(specs),
        "jobs": jobs,
        "ended": ended,
        "tree_uses": tree_uses,
        "rare": rare,
    }
    return {
        "runs": runs,
        **{name: part for name, part in parts.items() if part},
        **({"due_in": min(timers)} if timers else {}),
    }

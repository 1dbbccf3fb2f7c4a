"""Store the facts of a record as rows of the run's history, where its timeline shows them too."""

from collections.abc import Iterable
from functools import lru_cache

from queuety_async.durable.engine.body_step import body_of
from queuety_async.durable.replay.record import (
    AnyFact,
    AttemptFailed,
    Cancelled,
    GivenUp,
    Result,
    Started,
    TimerSet,
)
from queuety_async.values import codec
from queuety_async.workflows.engine.effects import ForkPoint, HistoryEntry
from queuety_async.workflows.engine.move import Move


def record_facts(move: Move, facts: Iterable[AnyFact]) -> None:
    """A call counts as a transition when it ends. A result's value is a column of its own."""
    progress, body = move.progress, body_of(move)
    for fact in facts:
        progress.entries += 1
        body.length += 1
        if type(fact) is Result or type(fact) is GivenUp:
            progress.transitions += 1
            resume = _fork_point(progress.cost_units, progress.started_workflows)
            entry = HistoryEntry(progress.entries, progress.transitions, "transition", fact.call.name, resume)
            if isinstance(fact, GivenUp):
                entry.detail = "given up"
            elif fact.failure is not None:
                entry.detail = str(fact.failure.exception())
                body.bytes += len(entry.detail.encode())
            elif (value := fact.value) is not None:
                entry.patch, fact = value, Result(fact.call, fact.clock, None, None, fact.was_unreadable)
                body.bytes += len(value) if value.isascii() else len(value.encode())
        elif isinstance(fact, Started):
            entry = HistoryEntry(progress.entries, progress.transitions, "called", fact.call.name)
            entry.detail = None if fact.child_id is None else f"run {fact.child_id}"
        else:
            kind, name, detail = _described(fact)
            entry = HistoryEntry(progress.entries, progress.transitions, kind, name, detail=detail)
            body.is_told_of_cancel = body.is_told_of_cancel or isinstance(fact, Cancelled)
        entry.fact = codec.dump(fact)
        move.entries.append(entry)


@lru_cache(maxsize=256)
def _fork_point(cost_units: int, started_workflows: int) -> str:
    return codec.dump(ForkPoint(0, cost_units, started_workflows, None))


def _described(fact: AnyFact) -> tuple[str, str | None, str | None]:
    """The kind, the step's name and the detail that the timeline shows."""
    match fact:
        case TimerSet(call):
            return "timer", call.name, None
        case AttemptFailed(call, attempts, _, error):
            return "attempt_failed", call.name, f"Attempt {attempts}: {error}"
        case Cancelled(_, reason):
            return "cleaning_up", None, reason
        case _:
            return "reopened", None, None

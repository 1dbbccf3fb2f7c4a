"""Commit the most common report, that one step has succeeded, with a statement that can do nothing else.

The move is decided like any other. It only skips the exchange, which is made for every kind of effect and
may be busy with a claim. Whatever isn't committed here goes to the exchange, which finds out why.
"""

from functools import partial

import asyncpg

from queuety_async.durable.engine.report import BodyReport, BodyWaits
from queuety_async.durable.replay.record import Result
from queuety_async.errors import DatabaseUnavailable
from queuety_async.store.batcher import BATCH_BYTES, Batcher
from queuety_async.store.database import Session
from queuety_async.worker.running.services import Services
from queuety_async.workflows.engine.move import Move
from queuety_async.workflows.engine.run import Missing, Run
from queuety_async.workflows.engine.transition import transition

RECORD = "SELECT queuety.record_steps($1)"
MOST_AT_ONCE = 200
"""With more bodies than this, some run their next steps while the database records the others'."""
LARGEST_VALUE = 100_000

RecordedStep = tuple[int | str | None, ...]
"""`queuety.recorded_step`. The run's id comes first."""


class Recorder:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._batcher: Batcher[RecordedStep, bool] | None = None

    async def record(self, run: Run, report: BodyReport) -> tuple[Move, Run] | None:
        """The move that has committed, and the run after it. `None` if it is not known to have."""
        if report.job is None or (move := self._decide(run, report)) is None:
            return None
        [entry], after = move.entries, move.snapshot()
        step = (
            run.id, run.revision, *report.job, after.progress, move.step_name,
            entry.position, entry.transition, entry.step_name, entry.resume, entry.patch, entry.fact,
        )  # fmt: skip
        if self._batcher is None:
            self._batcher = self._services.session.part(_batcher)
        share = max(len(entry.patch or ""), BATCH_BYTES // MOST_AT_ONCE)
        try:
            return (move, after) if await self._batcher.send(step, share) else None
        except (DatabaseUnavailable, asyncpg.PostgresError):
            return None

    def _decide(self, run: Run, report: BodyReport) -> Move | None:
        """The report's move, if that leaves the run's status and timers as they are, and starts nothing."""
        if len(report.facts) != 1 or report.calls or report.held or type(report.then) is not BodyWaits:
            return None
        fact, definition = report.facts[0], self._services.definitions.get(run.definition)
        if definition is None or type(fact) is not Result or not 0 < len(fact.value or "") < LARGEST_VALUE:
            return None
        try:
            move = transition(definition, run, (report,), self._services.registry.guards)
        except Missing:
            return None
        is_more = move.effects or move.jobs or move.changes_timers or move.progress.outcome
        return None if is_more or len(move.entries) != 1 else move


def _batcher(session: Session) -> Batcher[RecordedStep, bool]:
    return Batcher(session, partial(_send, session))


async def _send(session: Session, steps: list[RecordedStep]) -> list[bool]:
    [(run_ids,)] = await session.dedicated.fetch(RECORD, steps)
    moved = set(run_ids or ())
    return [step[0] in moved for step in steps]

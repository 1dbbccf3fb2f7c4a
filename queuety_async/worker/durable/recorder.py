"""Commit the most common move, which adds one step's result, with a statement that can do nothing else.

It only skips the exchange, which is made for every kind of effect and may be busy with a claim. Whatever
isn't committed here goes to the exchange, which finds out why.
"""

import asyncio
from collections.abc import Callable, Collection

from queuety_async.store.connections import DedicatedConnection
from queuety_async.workflows.engine.move import Move
from queuety_async.workflows.engine.run import Run

RECORD = "SELECT queuety.record_steps($1)"
MOST_AT_ONCE = 200
"""With more bodies than this, some run their next steps while the database records the others'."""
LARGEST_VALUE = 100_000

RecordedStep = tuple[int | str | None, ...]
"""`queuety.recorded_step`."""
OnAnswer = Callable[[Run | None], None]
"""Is given the run as it is after the move, or `None` if the move is not known to have committed."""


class Recorder:
    """It answers by calling back, so that a body's next step starts with no task to wake in between."""

    def __init__(self, shared: DedicatedConnection, of_exchange: DedicatedConnection) -> None:
        self._shared = shared
        self._of_exchange = of_exchange
        self._waiting: list[tuple[RecordedStep, Run, OnAnswer]] = []
        self._has_arrived = asyncio.Event()

    def add(self, move: Move, on_answer: OnAnswer) -> bool:
        """False if the move does more than the statement can."""
        if len(move.entries) != 1 or move.effects or move.jobs or move.changes_timers:
            return False
        [entry] = move.entries
        if entry.patch is None or len(entry.patch) > LARGEST_VALUE or move.running_job is None:
            return False
        after, (job_id, claim) = move.snapshot(), move.running_job
        step = (
            after.id, move.run.revision, job_id, claim, after.progress, move.step_name,
            entry.position, entry.transition, entry.step_name, entry.resume, entry.patch, entry.fact,
        )  # fmt: skip
        if not self._waiting:
            self._has_arrived.set()
        self._waiting.append((step, after, on_answer))
        return True

    async def run(self) -> None:
        while True:
            while self._waiting:
                batch, self._waiting = self._waiting[:MOST_AT_ONCE], self._waiting[MOST_AT_ONCE:]
                moved = await self._commit([step for step, _, _ in batch])
                for _, after, on_answer in batch:
                    on_answer(after if after.id in moved else None)
            self._has_arrived.clear()
            await self._has_arrived.wait()

    async def _commit(self, steps: list[RecordedStep]) -> Collection[int]:
        """The runs that are known to have moved."""
        # The server process that has just claimed a lone function is awake, and has its rows at hand.
        is_alone = len(steps) == 1 and self._of_exchange.is_free
        try:
            [(run_ids,)] = await (self._of_exchange if is_alone else self._shared).fetch(RECORD, steps)
        except Exception:
            return ()
        return set(run_ids or ())

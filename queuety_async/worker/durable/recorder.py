"""Commit the most common moves of a body, which only add to its record and set its timer.

They skip the exchange, which is made for every kind of effect and may be busy with a claim. Whatever isn't
committed here goes to the exchange, which finds out why.
"""

import asyncio
from collections.abc import Callable, Collection

from msgspec import UNSET

from queuety_async.store.connections import DedicatedConnection
from queuety_async.workflows.engine.move import Move
from queuety_async.workflows.engine.run import Run

RECORD = "SELECT queuety.record_steps($1)"
MOST_AT_ONCE = 200
"""With more bodies than this, some run their next steps while the database records the others'."""
MOST_ENTRIES = 20
MOST_BYTES = 100_000
"""A larger move is left to the exchange, which limits the size of its statements."""

RecordedStep = tuple[float | str | None, ...]
"""`queuety.recorded_step`."""
OnAnswer = Callable[[Run | None], None]
"""Is given the run as it is after the move, or `None` if the move is not known to have committed."""
_NO_CHANGE = (None,) * 7


class Recorder:
    """It answers by calling back, so that a body's next step starts with no task to wake in between."""

    def __init__(self, shared: DedicatedConnection, of_exchange: DedicatedConnection) -> None:
        self._shared = shared
        self._of_exchange = of_exchange
        self._waiting: list[tuple[int, list[RecordedStep], Run, OnAnswer]] = []
        self._last_number = 0
        """A move is known by a number, since a job that has lost its claim may have one for the same run."""
        self._has_arrived = asyncio.Event()

    def add(self, move: Move, on_answer: OnAnswer) -> bool:
        """False if the move does more than the statement can."""
        if move.effects or move.jobs or move.running_job is None or not move.entries:
            return False
        number = self._last_number = (self._last_number + 1) % 2**31
        after, (job_id, claim), wake_in = move.snapshot(), move.running_job, move.wake_in
        timer = (False, None) if wake_in is UNSET else (True, wake_in)
        change: RecordedStep = (move.run.revision, job_id, claim, after.progress, move.step_name, *timer)
        steps, size = [], 0
        for entry in move.entries:
            steps.append((
                number, after.id, *change, entry.position, entry.transition, entry.kind, entry.step_name,
                entry.resume, entry.patch, entry.detail, entry.fact,
            ))  # fmt: skip
            size += len(entry.patch or entry.fact or "")
            change = _NO_CHANGE
        if size > MOST_BYTES:
            return False
        if not self._waiting:
            self._has_arrived.set()
        self._waiting.append((number, steps, after, on_answer))
        return True

    async def run(self) -> None:
        while True:
            while self._waiting:
                batch, self._waiting = self._waiting[:MOST_AT_ONCE], self._waiting[MOST_AT_ONCE:]
                committed = await self._commit([step for move in batch for step in move[1]], len(batch))
                for number, _, after, on_answer in batch:
                    on_answer(after if number in committed else None)
            self._has_arrived.clear()
            await self._has_arrived.wait()

    async def _commit(self, steps: list[RecordedStep], moves: int) -> Collection[int]:
        """The numbers of the moves that are known to have committed."""
        # The server process that has just claimed a lone function is awake, and has its rows at hand.
        connection = self._of_exchange if moves == 1 and self._of_exchange.is_free else self._shared
        try:
            [(numbers,)] = await connection.fetch(RECORD, steps)
        except Exception:
            return ()
        return set(numbers or ())

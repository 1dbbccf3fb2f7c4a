"""How a worker shares limited units with the others."""

import asyncio
from collections import Counter

from queuety_async.store.batcher import Batcher
from queuety_async.store.database import Session
from queuety_async.worker.running.attempt import Attempt, ClaimedJob

NOTIFY_FREED = "SELECT queuety.notify_workers('f', '0', $1)"
PAUSES = (0.001, 0.002, 0.004, 0.008)


class Sharing:
    """Under a budget that binds, a worker gives way for a moment to one that is claiming already.

    That one picks up what this one freed, so the units gather on as few workers as can use them. Spread
    thinly over many, each exchange would move a job or two, and all would queue for one lock.
    """

    def __init__(self, session: Session) -> None:
        self.is_blocked = False
        """Whether a shared limit refused a job in the last claim."""
        self._session = session
        self._pauses = 0
        self._freed: list[int] = []
        self._reused: list[int | None] = []
        self._is_giving_way = False

    @property
    def waits_for_locks(self) -> bool:
        return not self.is_blocked or self._pauses >= len(PAUSES)

    def freed(self, settled: list[Attempt]) -> None:
        self._freed += [key for attempt in settled if (key := attempt.job.units_key) is not None]

    def claimed(self, jobs: list[ClaimedJob]) -> None:
        if self._freed:
            self._reused += [job.units_key for job in jobs]

    def give_way(self) -> float:
        """The seconds until the next try."""
        self._is_giving_way = True
        self._pauses += 1
        return PAUSES[self._pauses - 1]

    def announce(self, worker_id: int) -> None:
        """After an exchange: tell the other workers of units that this one freed and did not use again."""
        if self._is_giving_way:
            self._is_giving_way = False
            return
        self._pauses = 0
        freed, reused, self._freed, self._reused = self._freed, self._reused, [], []
        if freed and freed != reused and Counter[int | None](freed) - Counter(reused):
            # On another connection, so that the next exchange need not wait. Polls make up for a failure.
            self._session.part(_hints).submit(worker_id).add_done_callback(asyncio.Future.exception)


def _hints(session: Session) -> Batcher[int, None]:
    async def send(worker_ids: list[int]) -> list[None]:
        for worker_id in set(worker_ids):
            await session.dedicated.fetch(NOTIFY_FREED, worker_id)
        return [None] * len(worker_ids)

    return Batcher(session, send)

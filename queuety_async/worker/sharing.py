"""How a worker shares limited units with the others."""

import asyncio
from collections import Counter
from collections.abc import Iterable

from queuety_async.store.batcher import Batcher
from queuety_async.store.database import Session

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
        self._freed: list[int | None] = []

    @property
    def is_patient(self) -> bool:
        return not self.is_blocked or self._pauses >= len(PAUSES)

    def freed(self, footprints: Iterable[int | None]) -> None:
        self._freed += [footprint for footprint in footprints if footprint is not None]

    def give_way(self) -> float:
        """The seconds until the next try."""
        self._pauses += 1
        return PAUSES[self._pauses - 1]

    def pass_on(self, claimed: list[int | None], worker_id: int) -> None:
        """After a claim, or an exchange with no room for one: tell the others of freed units that it left."""
        self._pauses = 0
        freed, self._freed = self._freed, []
        if freed and freed != claimed and Counter(freed) - Counter(claimed):
            # On another connection, so that the next exchange need not wait. Polls make up for a failure.
            self._session.part(_hints).submit(worker_id).add_done_callback(asyncio.Future.exception)


def _hints(session: Session) -> Batcher[int, None]:
    async def send(worker_ids: list[int]) -> list[None]:
        for worker_id in set(worker_ids):
            await session.dedicated.fetch(NOTIFY_FREED, worker_id)
        return [None] * len(worker_ids)

    return Batcher(session, send)

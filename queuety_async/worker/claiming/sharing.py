"""How a worker shares limited units with the others."""

import asyncio
import hashlib
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

from queuety_async.store.batcher import Batcher
from queuety_async.store.database import Session
from queuety_async.worker.running.attempt import Attempt, ClaimedJob

NOTIFY_FREED = "SELECT queuety.notify_workers('f', $2, $1)"
PAUSES = (0.001, 0.002, 0.004, 0.008)
MOST_IN_HINT = 400
"""A notification holds 8,000 bytes."""


@lru_cache(maxsize=4096)
def digest(scope: str) -> str:
    """A scope as hints name it. It is short, and tells no tenant's name to whoever listens."""
    return hashlib.blake2b(scope.encode(), digest_size=8).hexdigest()


def _digests(units_keys: Iterable[str]) -> list[str]:
    """Those of the scopes that these values of `queuety.units_key` name."""
    scopes = set()
    for key in units_keys:
        _, queue, *groups = key.split("\x01")
        scopes.add("queue:" + queue)
        scopes.update("group:" + group for group in groups)
    return [digest(scope) for scope in scopes]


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
        self._freed: list[str] = []
        self._reused: list[str | None] = []
        self._to_announce: set[str] = set()
        """The digests of scopes that have more room, even if this worker uses its freed units again."""
        self._will_retry_soon = False

    @property
    def waits_for_locks(self) -> bool:
        return not self.is_blocked or self._pauses >= len(PAUSES)

    def freed(self, settled: list[Attempt]) -> None:
        self._freed += [key for attempt in settled if (key := attempt.job.units_key) is not None]

    def free(self, units_key: str | None, *, with_refund: bool) -> None:
        """A permit has ended. What it gives back to a rate is news even if its budgets are used again."""
        if units_key is not None:
            self._freed.append(units_key)
            if with_refund:
                self._to_announce.update(_digests([units_key]))

    def unreserve(self, digests: list[str]) -> None:
        """This worker no longer keeps units free in these scopes."""
        self._to_announce.update(digests)

    def freed_scopes(self) -> list[str]:
        """The digests of the scopes whose units this worker has freed since it last told the others."""
        return _digests(set(self._freed))

    def claimed(self, jobs: list[ClaimedJob]) -> None:
        self._pauses = 0
        if self._freed:
            self._reused += [job.units_key for job in jobs]

    def give_way(self, at_least: float) -> float:
        """The seconds until the next try. After a long pause, that try waits for the lock."""
        pause = max(at_least, PAUSES[self._pauses])
        self._pauses = bisect_right(PAUSES, pause)
        self._will_retry_soon = pause <= PAUSES[-1]
        return pause

    def announce(self, worker_id: int) -> None:
        """After an exchange: tell the other workers of units that this one freed and did not use again."""
        if self._will_retry_soon:
            self._will_retry_soon = False
            return
        freed, reused, self._freed, self._reused = self._freed, self._reused, [], []
        digests, self._to_announce = self._to_announce, set()
        if freed and freed != reused:
            digests.update(_digests(Counter(freed) - Counter(filter(None, reused))))
        if digests:
            # On another connection, so that the next exchange need not wait. Polls make up for a failure.
            self._session.part(_hints).submit((worker_id, digests)).add_done_callback(
                asyncio.Future.exception
            )


def _hints(session: Session) -> Batcher[tuple[int, set[str]], None]:
    async def send(hints: list[tuple[int, set[str]]]) -> list[None]:
        by_worker: dict[int, set[str]] = {}
        for worker_id, digests in hints:
            by_worker.setdefault(worker_id, set()).update(digests)
        for worker_id, freed in by_worker.items():
            names = list(freed)
            for first in range(0, len(names), MOST_IN_HINT):
                await session.dedicated.fetch(
                    NOTIFY_FREED, worker_id, ",".join(names[first : first + MOST_IN_HINT])
                )
        return [None] * len(hints)

    return Batcher(session, send)

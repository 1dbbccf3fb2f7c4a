"""Wait for jobs and runs to end. However many wait, one query at a time looks for them."""

import asyncio
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from queuety_async.errors import DatabaseUnavailable
from queuety_async.store.database import Session
from queuety_async.store.listener import POLL, Listener
from queuety_async.values.units import Duration, seconds


def _within(ids: Collection[int], lowest: int, highest: int) -> list[int]:
    if highest - lowest < len(ids):
        return [id for id in range(lowest, highest + 1) if id in ids]
    return [id for id in ids if lowest <= id <= highest]


class Endings:
    """`sql` takes ids, and returns a row, id first, for each that has ended or doesn't exist."""

    def __init__(self, session: Session, kind: str, sql: str) -> None:
        self._session = session
        self._kind = kind
        self._sql = sql
        self._waiting: dict[int, set[asyncio.Future[Any]]] = {}
        self._to_check: set[int] = set()
        self._stirred = asyncio.Event()
        self._poll: asyncio.TimerHandle | None = None
        session.part(Listener).subscribe("done", self._hear)
        session.spawn(self._run)

    async def wait(self, id: int, timeout: Duration | None) -> Any:
        limit = None if timeout is None else seconds(timeout, "timeout", allow_zero=True)
        ending: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(id, set()).add(ending)
        self._check([id])
        try:
            if limit == 0 and (rows := await self._session.fetch(self._sql, [id])):
                return rows[0]
            async with asyncio.timeout(limit):
                return await ending
        except TimeoutError:
            raise TimeoutError(
                f"{self._kind[:-1].capitalize()} {id} did not end within {limit:g} seconds."
            ) from None
        finally:
            self._waiting[id].discard(ending)
            if not self._waiting[id]:
                del self._waiting[id]

    def _hear(self, hint: str | None) -> None:
        if hint is None:
            self._check(self._waiting)
        elif self._waiting and hint.startswith(self._kind):
            _, lowest, highest = hint.split()
            self._check(_within(self._waiting, int(lowest), int(highest)))

    def _check(self, ids: Collection[int]) -> None:
        if ids:
            self._to_check.update(ids)
            self._stirred.set()

    def _look_at_all(self) -> None:
        self._poll = None
        self._check(self._waiting)

    async def _run(self) -> None:
        try:
            while True:
                await self._stirred.wait()
                self._stirred.clear()
                ids, self._to_check = list(self._to_check), set()
                try:
                    for row in await self._session.dedicated.fetch(self._sql, ids):
                        for ending in self._unanswered([row[0]]):
                            ending.set_result(row)
                except DatabaseUnavailable:
                    await asyncio.sleep(POLL / 4)  # a waiter outlasts an outage
                except Exception as error:
                    for ending in self._unanswered(ids):
                        ending.set_exception(error)
                if self._poll is None:
                    self._poll = asyncio.get_running_loop().call_later(POLL, self._look_at_all)
        finally:
            if self._poll is not None:
                self._poll.cancel()
            for ending in self._unanswered(self._waiting):
                ending.set_exception(DatabaseUnavailable("The app was closed while waiting for a result."))

    def _unanswered(self, ids: Collection[int]) -> list[asyncio.Future[Any]]:
        return [ending for id in ids for ending in self._waiting.get(id, ()) if not ending.done()]


class Stirrings:
    """Tells readers of streams when there may be something new."""

    def __init__(self, session: Session) -> None:
        self._events: dict[str, dict[int, set[asyncio.Event]]] = {"jobs": {}, "runs": {}, "streams": {}}
        session.part(Listener).subscribe("done", self._hear)

    @contextmanager
    def watch(self, **ids: int) -> Iterator[asyncio.Event]:
        event = asyncio.Event()
        for kind, id in ids.items():
            self._events[kind].setdefault(id, set()).add(event)
        try:
            yield event
        finally:
            for kind, id in ids.items():
                self._events[kind][id].discard(event)
                if not self._events[kind][id]:
                    del self._events[kind][id]

    def _hear(self, hint: str | None) -> None:
        kind, lowest, highest = (hint or f"streams {-(2**63)} {2**63}").split()
        watched = self._events.get(kind, {})
        for id in _within(watched, int(lowest), int(highest)):
            for event in watched[id]:
                event.set()


async def stirred(event: asyncio.Event, longest: float = POLL) -> None:
    """Wait until `event` is set, or at most `longest` seconds."""
    with suppress(TimeoutError):
        async with asyncio.timeout(longest):
            await event.wait()

"""Wait for something to happen in the database. However many callers wait, they share one query."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from queuety_async.context import running
from queuety_async.errors import DatabaseUnavailable
from queuety_async.store.database import Session
from queuety_async.store.listener import POLL, Listener
from queuety_async.store.paging import PAGE_BYTES
from queuety_async.values.units import Duration, seconds

Key = TypeVar("Key", bound=Hashable)


def ids_within(ids: Collection[int], lowest: int, highest: int) -> list[int]:
    """Those of `ids` in a range, found in a time that grows only with the smaller of the two."""
    if highest - lowest < len(ids):
        return [id for id in range(lowest, highest + 1) if id in ids]
    return [id for id in ids if lowest <= id <= highest]


class Waiters(ABC, Generic[Key]):
    """Callers that each wait for a key's answer.

    A key is looked up when a notification points at it. Notifications can be lost, so all keys are also
    looked up once in each `POLL`. Callers wait through an outage.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._waiting: dict[Key, set[asyncio.Future[Any]]] = {}
        self._to_check: set[Key] = set()
        self._has_work = asyncio.Event()
        self._poll: asyncio.TimerHandle | None = None
        session.part(Listener).subscribe("done", self._on_notification)
        session.spawn(self._run)
        session.on_close(self._close)

    @abstractmethod
    async def _look_up(self, keys: list[Key]) -> None:
        """Call `_answer` for each of the keys that has its answer."""

    @abstractmethod
    def _notice(self, kind: str, lowest: int, highest: int) -> None:
        """Something has happened to the jobs, runs or streams in this range of ids."""

    def _add(self, key: Key) -> asyncio.Future[Any]:
        answer: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(key, set()).add(answer)
        self._schedule_poll()
        return answer

    def _remove(self, key: Key, answer: asyncio.Future[Any]) -> None:
        self._waiting[key].discard(answer)
        if not self._waiting[key]:
            del self._waiting[key]

    def _answer(self, key: Key, value: object) -> None:
        for answer in self._waiting.get(key, ()):
            if not answer.done():
                answer.set_result(value)

    def _fail(self, keys: Iterable[Key], error: Exception) -> None:
        for key in keys:
            for answer in self._waiting.get(key, ()):
                if not answer.done():
                    answer.set_exception(error)

    def _check(self, keys: Collection[Key]) -> None:
        if keys:
            self._to_check.update(keys)
            self._has_work.set()

    def _on_notification(self, payload: str | None) -> None:
        if payload is None:
            self._check(self._waiting)
        elif self._waiting:
            kind, lowest, highest = payload.split()
            self._notice(kind, int(lowest), int(highest))

    def _schedule_poll(self) -> None:
        if self._poll is None:
            self._poll = asyncio.get_running_loop().call_later(POLL, self._check_all)

    def _check_all(self) -> None:
        self._poll = None
        self._check(self._waiting)

    async def _run(self) -> None:
        while True:
            await self._has_work.wait()
            self._has_work.clear()
            keys, self._to_check = list(self._to_check), set()
            try:
                await self._look_up(keys)
            except DatabaseUnavailable:
                await asyncio.sleep(POLL / 4)
            except Exception as error:
                self._fail(keys, error)
            finally:
                self._schedule_poll()

    def _close(self) -> None:
        if self._poll is not None:
            self._poll.cancel()
        self._fail(self._waiting, DatabaseUnavailable("The app was closed while this call was waiting."))


class EndedWork(NamedTuple):
    id: int
    status: str | None
    """`None` if there is no such job or run."""
    error: str | None
    value: Any
    """The JSON text of a job's result or of a run's final state, if there is one."""


class Endings(Waiters[int]):
    """Callers that wait for jobs, or for runs, to end."""

    def __init__(self, session: Session, kind: Literal["jobs", "runs"]) -> None:
        super().__init__(session)
        self._kind = kind
        self._sql = f"SELECT * FROM queuety.find_ended_{kind}($1, {PAGE_BYTES})"

    async def wait(self, id: int, timeout: Duration | None) -> EndedWork:
        limit = None if timeout is None else seconds(timeout, "timeout", allow_zero=True)
        ending: asyncio.Future[EndedWork] = self._add(id)
        self._check([id])
        try:
            if limit == 0 and (rows := await self._session.fetch(self._sql, [id])):
                return _ending(rows[0])
            with self._noted_by_handler(id, ending):
                async with asyncio.timeout(limit):
                    return await ending
        except TimeoutError:
            raise TimeoutError(
                f"{self._kind[:-1].capitalize()} {id} did not end within {limit:g} seconds."
            ) from None
        finally:
            self._remove(id, ending)

    def _noted_by_handler(self, id: int, ending: asyncio.Future[EndedWork]) -> AbstractContextManager[None]:
        """A handler lends its slot to the work that it waits for."""

        def fail(error: Exception) -> None:
            if not ending.done():
                ending.set_exception(error)

        if (context := running.get()) is None:
            return nullcontext()
        return context._waiting_for(self._session, "job" if self._kind == "jobs" else "run", id, fail)

    def _notice(self, kind: str, lowest: int, highest: int) -> None:
        if kind == self._kind:
            self._check(ids_within(self._waiting, lowest, highest))

    async def _look_up(self, keys: list[int]) -> None:
        page: list[int] = []
        size = 0
        for id, value_size in (await self._answer_page(keys)).items():
            page.append(id)
            size += value_size
            if size >= PAGE_BYTES:
                await self._answer_page(page)
                page, size = [], 0
        if page:
            await self._answer_page(page)

    async def _answer_page(self, ids: list[int]) -> dict[int, int]:
        """Returns the sizes, by id, of the values that didn't fit in the page."""
        withheld = {}
        for row in await self._session.dedicated.fetch(self._sql, ids):
            if row["withheld_bytes"] is None:
                self._answer(row["id"], _ending(row))
            else:
                withheld[row["id"]] = row["withheld_bytes"]
        return withheld


def _ending(row: Any) -> EndedWork:
    return EndedWork(row["id"], row["status"], row["error"], row["value"])

"""Read what handlers emit and the artifacts that they store."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from queuety_async.errors import DatabaseUnavailable, NotFound
from queuety_async.store.database import Database, Session
from queuety_async.store.listener import POLL
from queuety_async.store.paging import PAGE_BYTES
from queuety_async.store.waiters import Waiters, ids_within
from queuety_async.values import codec
from queuety_async.values.units import whole

Scope = Literal["job", "run", "tree", "subtree"]
"""Whose chunks are read: a job's, one run's, or also those of the runs below a root or below another run."""

PAGE = 500
READ_CHUNKS = f"SELECT * FROM queuety.read_chunks($1, $2, $3, $4, {PAGE}, {PAGE_BYTES})"
FIND_CHANGED = "SELECT place FROM queuety.find_changed_streams($1, $2, $3, $4)"
READ_ARTIFACTS = f"""
SELECT name, value, bytes >= {PAGE_BYTES} OR place = {PAGE} AS is_full FROM (
    SELECT *, sum(octet_length(value)) OVER so_far AS bytes, row_number() OVER so_far AS place FROM (
        SELECT name, value FROM queuety.attachments WHERE owner_id = $1 AND kind = $2 AND name > $3
        ORDER BY name LIMIT {PAGE}
    ) AS candidates WINDOW so_far AS (ORDER BY name)
) AS measured WHERE bytes - octet_length(value) < {PAGE_BYTES} ORDER BY name
"""


class Chunk(msgspec.Struct, frozen=True):
    """One `emit()`. Resume after it by passing its `id` as `after=`. A retry emits under a new `attempt`."""

    id: int
    workflow_id: int | None
    step: str | None
    index: int | None
    attempt: int
    data: Any
    job_id: int


@dataclass(eq=False, slots=True)
class _Reader:
    scope: Scope
    owner_id: int
    stream_id: int
    newest_id: int | None = None
    """The newest chunk in the whole stream at its last read, also if that is outside its scope."""


class _Readers(Waiters[_Reader]):
    """The open streams of a session. A silent one sends no query of its own."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._by_id: dict[str, dict[int, set[_Reader]]] = {"jobs": {}, "runs": {}, "streams": {}}

    @contextmanager
    def watch(self, reader: _Reader) -> Iterator[asyncio.Future[None]]:
        """Gives a future that is done when the reader may have something new to read."""
        owners = self._by_id["jobs" if reader.scope == "job" else "runs"]
        places = ((owners, reader.owner_id), (self._by_id["streams"], reader.stream_id))
        for readers, id in places:
            readers.setdefault(id, set()).add(reader)
        change = self._add(reader)
        try:
            yield change
        finally:
            self._remove(reader, change)
            if change.done() and not change.cancelled():
                change.exception()  # A reader that has stopped needn't hear that the app was closed.
            for readers, id in places:
                readers[id].discard(reader)
                if not readers[id]:
                    del readers[id]

    def _notice(self, kind: str, lowest: int, highest: int) -> None:
        readers = self._by_id.get(kind, {})
        for id in ids_within(readers, lowest, highest):
            if lowest == highest:
                for reader in readers[id]:
                    self._answer(reader, None)
            else:
                # A range may span many ids to which nothing happened, so one query sorts them out.
                self._check(readers[id])

    async def _look_up(self, keys: list[_Reader]) -> None:
        rows = await self._session.dedicated.fetch(
            FIND_CHANGED,
            [reader.scope for reader in keys],
            [reader.owner_id for reader in keys],
            [reader.stream_id for reader in keys],
            [reader.newest_id for reader in keys],
        )
        for row in rows:
            self._answer(keys[row["place"] - 1], None)

    async def wait_for_database(self, reader: _Reader, change: asyncio.Future[None]) -> None:
        """After a read has failed, wait until the shared query finds something for the reader to read."""
        reader.newest_id = None
        await asyncio.sleep(POLL / 4)
        await change


async def read_stream(
    db: Database, scope: Scope, owner_id: int, stream_id: int, after: int | None
) -> AsyncIterator[Chunk]:
    last_id = whole(after or 0, "after", minimum=0)
    reader = _Reader(scope, owner_id, stream_id)
    while True:
        session = db.session
        readers = session.part(_Readers)
        # Watching begins before the read, or a chunk that arrives in between would wait for the next poll.
        with readers.watch(reader) as change:
            try:
                rows = await session.fetch(READ_CHUNKS, scope, owner_id, stream_id, last_id)
            except DatabaseUnavailable:
                await readers.wait_for_database(reader, change)
                continue
            is_over, is_full = rows[-1]["is_over"], rows[-1]["is_full"]
            reader.newest_id = rows[-1]["newest_id"]
            if is_over is None:
                raise NotFound(f"Nothing with the id {owner_id} is there to stream. It may have been purged.")
            rows.reverse()
            while rows and (row := rows.pop())["id"] is not None:
                last_id = row["id"]
                yield _chunk(row)
            if not is_full:
                if is_over:
                    return
                await change


def _chunk(row: Any) -> Chunk:
    _, _, _, id, run_id, step_name, index, attempt, data, job_id = row
    return Chunk(id, run_id, step_name, index, attempt, codec.decode(data), job_id)


async def read_artifacts(db: Database, kind: str, owner_id: int) -> dict[str, Any]:
    """They are read a page at a time, so that their text is never all in memory beside their values."""
    artifacts: dict[str, Any] = {}
    after = ""
    while rows := await db.fetch(READ_ARTIFACTS, owner_id, kind, after):
        artifacts |= {row["name"]: codec.decode(row["value"]) for row in rows}
        if not rows[-1]["is_full"]:
            break
        after = rows[-1]["name"]
    return artifacts

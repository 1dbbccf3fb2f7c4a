"""Insert jobs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, Generic, Protocol, TypeVar

import asyncpg
import msgspec

from queuety_async.errors import InvalidDefinition, NotFound
from queuety_async.jobs.handle import JobHandle
from queuety_async.jobs.handler import Registry
from queuety_async.jobs.options import Spec
from queuety_async.limits.ceilings import Ceilings
from queuety_async.store.batcher import BATCH_BYTES, BATCH_ITEMS, Batcher
from queuety_async.store.connections import Queries, SchemaConnection
from queuety_async.store.database import AnyConnection, Session
from queuety_async.values import codec

R_co = TypeVar("R_co", covariant=True)
R = TypeVar("R")

# Jobs that are alike and due now skip add_jobs, whose JSON takes as long as the insert itself.
ADD_ALIKE = """
WITH added AS (
    INSERT INTO queuety.jobs (
        status, handler, queue, priority, max_attempts, timeout, cost_units, rate_units, backoff,
        concurrency_group, concurrency_limit, trace, payload, id)
    SELECT 'pending', $1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, unnest($12::text[]),
        nextval('queuety.job_ids')
    WHERE (SELECT queuety.make_ids_safe())  -- as a subquery, it runs once and not for each job
    RETURNING id
)
SELECT array_agg(id), queuety.notify_workers('j', min(id)::text) FROM added
"""
ADD_ONE = """
INSERT INTO queuety.jobs (
    status, handler, queue, priority, max_attempts, timeout, cost_units, rate_units, backoff,
    concurrency_group, concurrency_limit, trace, payload)
VALUES ('pending', $1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12)
RETURNING id, queuety.notify_workers('j', id::text)
"""
ADD_MIXED = """
SELECT ids, CASE WHEN $3 THEN queuety.notify_workers('j', ids[1]::text) END
FROM queuety.add_jobs($1::text::jsonb, $2::text::jsonb) AS ids
"""
# Ids are drawn in the order given, and keys are taken in one order, so that two statements can't
# deadlock. A volatile output is evaluated after the sort.
ADD_UNIQUE = """
SELECT array_agg(id ORDER BY k), queuety.notify_workers('j', min(id)::text) FROM (
    SELECT k, queuety.add_unique_job(
        jsonb_build_array(job -> 0),
        jsonb_build_array(jsonb_build_array(1, job -> 1, NULL, NULL, NULL, new_id))) AS id
    FROM (
        SELECT job, k, nextval('queuety.job_ids') AS new_id
        FROM jsonb_array_elements($1::text::jsonb) WITH ORDINALITY AS given (job, k)
        WHERE (SELECT queuety.make_ids_safe()) OFFSET 0
    ) AS numbered
    ORDER BY job -> 0 ->> 'handler', job -> 0 ->> 'unique_key', k
) AS added
"""
TAKE_TURN = "SELECT pg_advisory_xact_lock(hashtext('queuety.keyed_batches'), 0)"
FIND_MISSING = "SELECT id FROM unnest($1::bigint[]) AS id WHERE NOT queuety.has_job(id)"


class JobCall(Generic[R_co]):
    """A job with its arguments and options, ready for `dispatch_many` or a schedule."""

    __slots__ = ("connection", "decode", "payload", "spec")

    def __init__(
        self, spec: Spec, payload: str, decode: Callable[[str], Any], connection: AnyConnection = None
    ) -> None:
        self.spec = spec
        self.payload = payload
        self.decode = decode
        self.connection = connection


class Call(Protocol):
    payload: str
    connection: AnyConnection


C = TypeVar("C", bound=Call)


def _shared_inserts(session: Session) -> Batcher[JobCall[Any], int]:
    return Batcher(session, lambda calls: _insert(session.dedicated, calls))


async def dispatch_job(registry: Registry, call: JobCall[R]) -> JobHandle[R]:
    session, spec = registry.db.session, call.spec
    if call.connection is not None or spec.unique_key or spec.after_id is not None:
        # These may wait on a caller's transaction, so they share no insert.
        return (await dispatch_jobs(registry, [call]))[0]
    if spec.cost_units > 1 or spec.rate_units > 1:
        await session.part(Ceilings).check([spec.need])
    if registry.tracer is not None:
        [call] = _traced([call], registry.tracer())
    id = await session.part(_shared_inserts).send(call, len(call.payload))
    return JobHandle(registry.db, id, call.decode)


async def dispatch_jobs(
    registry: Registry, calls: Iterable[JobCall[R]], connection: AnyConnection = None
) -> list[JobHandle[R]]:
    db = registry.db
    trace = registry.tracer and registry.tracer()

    async def insert(link: Queries, chunk: list[JobCall[R]]) -> list[JobHandle[R]]:
        specs = {call.spec for call in chunk}
        await db.session.part(Ceilings).check(spec.need for spec in specs)
        if parents := [spec.after_id for spec in specs if spec.after_id is not None]:
            for (missing,) in await link.fetch(FIND_MISSING, parents):
                raise NotFound(f"after= names job {missing}, which doesn't exist or isn't committed.")
        ids = await _insert(link, _traced(chunk, trace))
        return [JobHandle(db, id, call.decode) for id, call in zip(ids, chunk, strict=True)]

    return await all_or_none(db.session, calls, JobCall, connection, insert, _is_unique)


async def all_or_none(
    session: Session,
    calls: Iterable[C],
    kind: type[Any],
    connection: AnyConnection,
    insert: Callable[[Queries, list[C]], Any],
    has_key: Callable[[C], bool],
) -> list[Any]:
    """Insert `calls` a chunk at a time, in one transaction if it takes more than one statement."""
    chunks = _chunks(calls, kind)
    first, second = next(chunks, None), next(chunks, None)
    if first is None:
        return []
    connection = first[0].connection if connection is None else connection

    async def insert_chunk(link: Queries, chunk: list[C]) -> list[Any]:
        if any(call.connection is not None and call.connection is not connection for call in chunk):
            raise InvalidDefinition("One dispatch_many can use only one connection. Pass it as connection=.")
        return list(await insert(link, chunk))

    async def insert_keyed(link: SchemaConnection, rest: list[list[C]]) -> list[Any]:
        """Keys are in order only within a chunk, and in none in a caller's transaction."""
        while True:
            with suppress(asyncpg.DeadlockDetectedError):
                async with link.transaction():
                    if len(rest) > 1:
                        await link.fetch(TAKE_TURN)
                    return [handle for chunk in rest for handle in await insert_chunk(link, chunk)]

    async with session.borrow(connection) as link:
        # In a caller's transaction, a deadlock is theirs to handle.
        is_ours = not link.connection.is_in_transaction()
        if second is None:
            if is_ours and len(first) > 1 and any(map(has_key, first)):
                return await insert_keyed(link, [first])
            return await insert_chunk(link, first)
        handles: list[Any] = []
        chunks = chain([first, second], chunks)
        async with link.transaction():
            for chunk in chunks:
                if is_ours and any(map(has_key, chunk)):
                    handles += await insert_keyed(link, [chunk, *chunks])
                else:
                    handles += await insert_chunk(link, chunk)
        return handles


def _chunks(calls: Iterable[C], kind: type[Any]) -> Iterator[list[C]]:
    chunk: list[C] = []
    size = 0
    for call in calls:
        if type(call) is not kind:
            raise InvalidDefinition(
                f"dispatch_many takes what .bind(...) returns, not a {type(call).__name__}."
            )
        chunk.append(call)
        size += len(call.payload)
        if size >= BATCH_BYTES or len(chunk) == BATCH_ITEMS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _is_unique(call: JobCall[Any]) -> bool:
    return call.spec.unique_key is not None


def _traced(calls: list[JobCall[R]], trace: str | None) -> list[JobCall[R]]:
    if trace is None:
        return calls
    return [
        JobCall(msgspec.structs.replace(call.spec, trace=trace), call.payload, call.decode) for call in calls
    ]


async def _insert(link: Queries, calls: list[JobCall[Any]]) -> Sequence[int]:
    spec = calls[0].spec
    if (
        _is_due(spec)
        and spec.unique_key is None
        and all(call.spec is spec or call.spec == spec for call in calls)
    ):
        columns = (*msgspec.structs.astuple(spec)[:10], spec.trace)
        if len(calls) == 1:
            return [(await link.fetch(ADD_ONE, *columns, calls[0].payload))[0][0]]
        rows = await link.fetch(ADD_ALIKE, *columns, [call.payload for call in calls])
    elif any(map(_is_unique, calls)):
        rows = await link.fetch(ADD_UNIQUE, codec.dump([(call.spec, call.payload) for call in calls]))
    else:
        specs: dict[Spec, int] = {}
        jobs = [(specs.setdefault(call.spec, len(specs) + 1), call.payload) for call in calls]
        rows = await link.fetch(
            ADD_MIXED, codec.dump(list(specs)), codec.dump(jobs), any(map(_is_due, specs))
        )
    ids: list[int] = rows[0][0]
    return ids


def _is_due(spec: Spec) -> bool:
    return spec.delay is None and spec.run_at is None

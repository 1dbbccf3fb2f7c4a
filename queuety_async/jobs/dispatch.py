"""Insert jobs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from operator import attrgetter
from typing import Any, Generic, Protocol, TypeVar

import asyncpg
import msgspec

from queuety_async.errors import InvalidDefinition, NotFound
from queuety_async.jobs.handle import JobHandle
from queuety_async.jobs.handler import Registry
from queuety_async.jobs.options import Spec
from queuety_async.limits.ceilings import Ceilings
from queuety_async.spend.owner import NOBODY, Owner, current_owner
from queuety_async.store.batcher import BATCH_BYTES, BATCH_ITEMS, Batcher
from queuety_async.store.connections import UNTIMED_TRANSACTION, LockTimeout, Queries, SchemaConnection
from queuety_async.store.database import AnyConnection, Session
from queuety_async.store.packed_lists import pack_list
from queuety_async.values import codec

R_co = TypeVar("R_co", covariant=True)
R = TypeVar("R")

ADD_JOBS = """
SELECT queuety.add_jobs($1::text::jsonb, queuety.unpack_list($2), $3::integer[], order_keys => $4)
"""
ADD_KEYED_JOBS = """
SELECT queuety.add_keyed_jobs(
    $1::text::jsonb, queuety.unpack_list($2), $3::integer[],
    order_keys => $4, unique_keys => $5, may_wait => $6)
"""
LOCK_KEYED_BATCHES = "SELECT pg_advisory_xact_lock(hashtext('queuety.keyed_batches'), 0)"
FIND_MISSING = "SELECT id FROM unnest($1::bigint[]) AS id WHERE NOT queuety.has_job(id)"

_payload_of, _spec_of = attrgetter("payload"), attrgetter("spec")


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


class Dispatchable(Protocol):
    payload: str
    connection: AnyConnection


C = TypeVar("C", bound=Dispatchable)


def _shared_inserts(session: Session) -> Batcher[JobCall[Any], int]:
    return Batcher(session, lambda calls: _insert(session.dedicated, calls))


def _shared_keyed_inserts(session: Session) -> Batcher[JobCall[Any], int | None]:
    """Gives `None` for every job if an open transaction has one of their keys."""

    async def insert(calls: list[JobCall[Any]]) -> Sequence[int | None]:
        try:
            return await _insert(session.dedicated, calls, may_wait=False)
        except (LockTimeout, asyncpg.DeadlockDetectedError):
            return [None] * len(calls)

    return Batcher(session, insert)


async def dispatch_job(registry: Registry, call: JobCall[R]) -> JobHandle[R]:
    session, spec = registry.db.session, call.spec
    if call.connection is not None or spec.after_id is not None:
        # These may wait on a caller's transaction, so they share no insert.
        return (await dispatch_jobs(registry, [call]))[0]
    await registry.publish_new_versions(session)
    if spec.is_heavy:
        await session.part(Ceilings).check([spec.need])
    owner = current_owner(registry.db)
    if owner is not None or registry.tracer is not None:
        [call] = _with_origin([call], owner, registry.tracer and registry.tracer())
    id: int | None
    if spec.unique_key is None:
        id = await session.part(_shared_inserts).send(call, len(call.payload))
    elif (id := await session.part(_shared_keyed_inserts).send(call, len(call.payload))) is None:
        async with session.borrow() as borrowed:
            [id] = await _insert(borrowed, [call])
    return JobHandle(registry.db, id, call.decode)


async def dispatch_jobs(
    registry: Registry, calls: Iterable[JobCall[R]], connection: AnyConnection = None
) -> list[JobHandle[R]]:
    db = registry.db
    await registry.publish_new_versions(db.session)
    owner, trace = current_owner(db), registry.tracer and registry.tracer()

    async def insert(borrowed: Queries, chunk: list[JobCall[R]]) -> list[JobHandle[R]]:
        specs = set(map(_spec_of, chunk))
        await db.session.part(Ceilings).check(spec.need for spec in specs if spec.is_heavy)
        if parents := [spec.after_id for spec in specs if spec.after_id is not None]:
            for (missing,) in await borrowed.fetch(FIND_MISSING, parents):
                raise NotFound(f"after= names job {missing}, which doesn't exist or isn't committed.")
        ids = await _insert(borrowed, _with_origin(chunk, owner, trace))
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

    async def insert_chunk(borrowed: Queries, chunk: list[C]) -> list[Any]:
        if any(call.connection is not None and call.connection is not connection for call in chunk):
            raise InvalidDefinition("One dispatch_many can use only one connection. Pass it as connection=.")
        return list(await insert(borrowed, chunk))

    async def insert_keyed(borrowed: SchemaConnection, rest: list[list[C]]) -> list[Any]:
        """Keys are in order only within a chunk, and in none in a caller's transaction."""
        while True:
            with suppress(asyncpg.DeadlockDetectedError):
                async with borrowed.transaction():
                    if len(rest) > 1:
                        await borrowed.fetch(LOCK_KEYED_BATCHES)
                    return [handle for chunk in rest for handle in await insert_chunk(borrowed, chunk)]

    async with session.borrow(connection) as borrowed:
        # In a caller's transaction, a deadlock is theirs to handle.
        is_ours = not borrowed.connection.is_in_transaction()
        if second is None:
            if is_ours and len(first) > 1 and any(map(has_key, first)):
                return await insert_keyed(borrowed, [first])
            return await insert_chunk(borrowed, first)
        handles: list[Any] = []
        chunks = chain([first, second], chunks)
        # The calls may come from a slow generator of the user's.
        async with borrowed.transaction(UNTIMED_TRANSACTION):
            for chunk in chunks:
                if is_ours and any(map(has_key, chunk)):
                    handles += await insert_keyed(borrowed, [chunk, *chunks])
                else:
                    handles += await insert_chunk(borrowed, chunk)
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


def _has_key(spec: Spec) -> bool:
    return spec.unique_key is not None or spec.order_key is not None


def _with_origin(calls: list[JobCall[R]], owner: Owner | None, trace: str | None) -> list[JobCall[R]]:
    """The calls with what they inherit from the place where they are dispatched."""
    if owner is None and trace is None:
        return calls
    specs = {spec: inheriting(spec, owner or NOBODY, trace) for spec in {call.spec for call in calls}}
    return [JobCall(specs[call.spec], call.payload, call.decode) for call in calls]


def inheriting(spec: Spec, owner: Owner, trace: str | None) -> Spec:
    parent = None if spec.is_detached else owner.parent
    tags = owner.tags_under(codec.decode(spec.tags) if spec.tags else None)
    return msgspec.structs.replace(
        spec,
        trace=trace,
        account=spec.account or owner.account,
        tags=codec.dump(tags) if tags else None,
        parent_run_id=parent and parent.id,
        is_cleanup=parent is not None and parent.is_cleanup,
    )


async def _insert(connection: Queries, calls: list[JobCall[Any]], may_wait: bool = True) -> Sequence[int]:
    payloads = pack_list(map(_payload_of, calls))
    distinct = list(dict.fromkeys(map(_spec_of, calls)))
    if not any(map(_has_key, distinct)):
        spec_numbers = None
        if len(distinct) > 1:
            numbers = {spec: number for number, spec in enumerate(distinct, 1)}
            spec_numbers = [numbers[call.spec] for call in calls]
        rows = await connection.fetch(ADD_JOBS, codec.dump(distinct), payloads, spec_numbers, None)
    else:
        specs, spec_numbers = _share_specs(calls)
        arguments = codec.dump(specs), payloads, spec_numbers, [call.spec.order_key for call in calls]
        if any(unique_keys := [call.spec.unique_key for call in calls]):
            rows = await connection.fetch(ADD_KEYED_JOBS, *arguments, unique_keys, may_wait)
        else:
            rows = await connection.fetch(ADD_JOBS, *arguments)
    ids: list[int] = rows[0][0]
    return ids


def _share_specs(calls: list[JobCall[Any]]) -> tuple[list[Spec], list[int]]:
    """Jobs that differ only in their keys share the first one's spec. Also returns each job's spec number."""
    specs: list[Spec] = []
    numbers: dict[Spec, int] = {}
    spec_numbers = []
    for call in calls:
        spec = call.spec
        likeness = msgspec.structs.replace(
            spec, unique_key=spec.unique_key and "any", order_key=spec.order_key and "any"
        )
        spec_numbers.append(number := numbers.setdefault(likeness, len(numbers) + 1))
        if number > len(specs):
            specs.append(spec)
    return specs, spec_numbers

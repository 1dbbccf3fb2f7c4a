"""Create runs."""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from queuety_async import codec
from queuety_async.context import running
from queuety_async.errors import BudgetExceeded, DatabaseUnavailable
from queuety_async.jobs.dispatch import all_or_none
from queuety_async.jobs.handler import Registry
from queuety_async.resources.ceilings import Ceilings, Need
from queuety_async.store.batcher import Batcher
from queuety_async.store.database import AnyConnection, Session
from queuety_async.store.link import Line, Queries
from queuety_async.workflows.commit import document
from queuety_async.workflows.definition import Definition
from queuety_async.workflows.events import Start
from queuety_async.workflows.planner import Definitions, Errand, plan
from queuety_async.workflows.run import Run

PUBLISH = """
INSERT INTO queuety.definitions
SELECT * FROM jsonb_populate_recordset(NULL::queuety.definitions, $1::text::jsonb) ORDER BY hash
ON CONFLICT DO NOTHING
"""
READ_PARENT = "SELECT id, coalesce(root_id, id), trees, tags::text FROM queuety.runs WHERE id = $1"
COUNT = "SELECT queuety.count_in_trees($1, 0, 0, 0, $2, true, true)::text"
FIND_KEYS = (
    "SELECT idempotency_key FROM queuety.workflow_dispatch_keys WHERE idempotency_key = ANY ($1::text[])"
)


class Bundle:
    """A checked definition, with those of all the runs that it can start."""

    def __init__(self, definition: Definition, children: Iterable["Bundle"] = ()) -> None:
        definition.check()
        self.definition = definition
        self.definitions = {definition.hash: definition}
        self.needs: set[Need] = {
            need
            for work in definition.works()
            if max((need := definition.resolve(work, "", "")[0].spec(work.handler, None).need)[3:]) > 1
        }
        for child in children:
            self.definitions |= child.definitions
            self.needs |= child.needs


class RunCall(msgspec.Struct):
    """A definition with a first state, ready for `dispatch_many` or a schedule."""

    bundle: Bundle
    payload: str
    key: str | None = None
    tags: dict[str, str] | None = None
    connection: AnyConnection = None
    progress: str = "{}"
    spend: int = 0
    trace: str | None = None
    parent: tuple[int, int, list[int] | None] | None = None
    """Its id, its root's, and its trees."""


def _shared_inserts(session: Session) -> Batcher[tuple[Registry, RunCall], int]:
    return Batcher(session, lambda items: _create(items[0][0], session.line, [call for _, call in items]))


async def dispatch_run(registry: Registry, call: RunCall) -> int:
    """The run's id, negated if its idempotency key had one already."""
    if call.key is not None or call.connection is not None or _parent_id(registry) is not None:
        # These may wait on a caller's transaction, so they share no insert.
        return (await dispatch_runs(registry, [call]))[0]
    session = registry.db.session
    await _prepare(session, [call.bundle])
    if registry.tracer is not None:
        call = msgspec.structs.replace(call, trace=registry.tracer())
    return await session.part(_shared_inserts).submit((registry, call), len(call.payload))


async def dispatch_runs(
    registry: Registry, calls: Iterable[RunCall], connection: AnyConnection = None
) -> list[int]:
    session = registry.db.session
    trace = registry.tracer and registry.tracer()

    async def insert(link: Queries, chunk: list[RunCall]) -> Sequence[int]:
        await _prepare(session, {call.bundle for call in chunk})
        return await _create(
            registry, link, [msgspec.structs.replace(call, trace=trace) for call in chunk] if trace else chunk
        )

    if (parent_id := _parent_id(registry)) is None:
        return await all_or_none(session, calls, RunCall, connection, insert)

    [(_, root_id, trees, tags)] = await session.line.fetch(READ_PARENT, parent_id)
    inherited = codec.decode(tags or "{}")
    children = [
        msgspec.structs.replace(
            call, parent=(parent_id, root_id, trees), tags=inherited | (call.tags or {}) or None
        )
        if isinstance(call, RunCall)
        else call
        for call in calls
    ]
    # Counted ahead, on a connection of our own: in the handler's transaction, the tree would stay
    # locked against the handler's own charges.
    counted = await _count_descendants(session, trees, children) if trees else 0
    try:
        ids: list[int] = await all_or_none(session, children, RunCall, connection, insert)
    except DatabaseUnavailable:  # they may exist, so they stay counted
        raise
    except Exception:
        await _uncount(session, trees, counted)
        raise
    await _uncount(session, trees, counted - sum(id > 0 for id in ids))
    return ids


def _parent_id(registry: Registry) -> int | None:
    context = running.get()
    return None if context is None else context._parent_in(registry.db)


async def _count_descendants(session: Session, trees: list[int], calls: list[RunCall]) -> int:
    keys = {call.key for call in calls if call.key is not None}
    taken = await session.line.fetch(FIND_KEYS, list(keys)) if keys else []
    count = sum(call.key is None for call in calls) + len(keys) - len(taken)
    [(refusal,)] = await session.part(_counters).fetch(COUNT, trees, count)
    if refusal is not None:
        budget, limit, needed = codec.decode(refusal)
        raise BudgetExceeded(budget, limit, needed, "for the runs that this step dispatches")
    return count


async def _uncount(session: Session, trees: list[int] | None, count: int) -> None:
    if trees and count > 0:
        await session.part(_counters).fetch(COUNT, trees, -count)


def _counters(session: Session) -> Queries:
    """Handlers' transactions may have taken the whole pool."""
    line = Line(session.address)
    session.exits.push_async_callback(line.close)
    return line


async def _prepare(session: Session, bundles: Iterable[Bundle]) -> None:
    known = session.part(Definitions)
    for bundle in bundles:
        if bundle.needs:
            await session.part(Ceilings).check(bundle.needs)
        if not bundle.definitions.keys() <= known.keys():
            rows = [
                {
                    "hash": hash,
                    "document": each.document,
                    **{field: getattr(each, field) for field in ("name", "version", "is_machine", "limits")},
                }
                for hash, each in bundle.definitions.items()
            ]
            await session.line.fetch(PUBLISH, codec.dump(rows))
            known.make_room()
            known.update(bundle.definitions)


async def _create(registry: Registry, link: Queries, calls: list[RunCall]) -> Sequence[int]:
    # A run under an ancestor's tree makes its first move on a worker, where the tree can refuse it.
    errands = [
        Errand(
            0,
            [] if call.parent and call.parent[2] else [Start()],
            Run(0, 0, call.bundle.definition.hash, call.progress, call.payload),
        )
        for call in calls
    ]
    await plan(link, registry.db.session.part(Definitions), registry.guards, errands)
    moves = [errand.decided() for errand in errands]
    for move in moves:
        if move.progress.phase == "new":
            move.wake_in = 0
    created = document(moves)
    keys: list[dict[str, Any]] = []
    for number, (call, run) in enumerate(zip(calls, created["runs"], strict=True), 1):
        run.definition, run.initial_state, run.spend = call.bundle.definition.hash, call.payload, call.spend
        run.idempotency_key, run.tags, run.trace = call.key, call.tags, call.trace
        if call.parent is not None:
            run.parent_id, run.root_id, trees = call.parent
            run.trees = trees or run.trees
        if call.key is not None:
            keys.append({"move": number, "key": call.key})
    [(ids,)] = await link.fetch(
        "SELECT queuety.create_runs($1)", codec.dump(created | ({"keys": keys} if keys else {}))
    )
    return list(ids)

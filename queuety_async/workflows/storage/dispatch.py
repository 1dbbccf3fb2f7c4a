"""Create runs."""

import asyncio
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import msgspec

from queuety_async.context import running
from queuety_async.jobs.dispatch import all_or_none
from queuety_async.jobs.handler import Registry
from queuety_async.limits.ceilings import Ceilings, Need
from queuety_async.store.batcher import Batcher
from queuety_async.store.connections import Queries
from queuety_async.store.database import AnyConnection, Session
from queuety_async.values import codec
from queuety_async.workflows.engine.definition import Definition
from queuety_async.workflows.engine.events import Start
from queuety_async.workflows.engine.run import Run
from queuety_async.workflows.storage import descendants
from queuety_async.workflows.storage.commit import document
from queuety_async.workflows.storage.planner import Definitions, Errand, plan

PUBLISH = """
INSERT INTO queuety.definitions
SELECT * FROM jsonb_populate_recordset(NULL::queuety.definitions, $1::text::jsonb) ORDER BY hash
ON CONFLICT DO NOTHING
"""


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

    def rows(self) -> list[dict[str, Any]]:
        """Its rows of `queuety.definitions`."""
        columns = ("hash", "document", "name", "version", "is_machine", "limits")
        return [{column: getattr(each, column) for column in columns} for each in self.definitions.values()]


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
    return Batcher(
        session, lambda items: _create(items[0][0], session.dedicated, [call for _, call in items])
    )


async def dispatch_run(registry: Registry, call: RunCall) -> int:
    """The run's id, negated if its idempotency key had one already."""
    if call.key is not None or call.connection is not None or _parent_id(registry) is not None:
        # These may wait on a caller's transaction, so they share no insert.
        return (await dispatch_runs(registry, [call]))[0]
    session = registry.db.session
    await _prepare(session, [call.bundle])
    if registry.tracer is not None:
        call = msgspec.structs.replace(call, trace=registry.tracer())
    return await session.part(_shared_inserts).send((registry, call), len(call.payload))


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

    parent_id = _parent_id(registry)
    if parent_id is not None:
        calls = list(calls)
    if parent_id is None or not calls or not all(isinstance(call, RunCall) for call in calls):
        return await all_or_none(session, calls, RunCall, connection, insert, _has_key)

    definitions = {call.bundle.definition.hash for call in calls}
    root_id, trees, tags = await descendants.read_parent(session, parent_id, definitions)
    parent = (parent_id, root_id, trees)
    children = [
        msgspec.structs.replace(call, parent=parent, tags=tags | (call.tags or {}) or None) for call in calls
    ]
    if not trees:
        return await all_or_none(session, children, RunCall, connection, insert, _has_key)
    connection = children[0].connection if connection is None else connection
    create = partial(all_or_none, session, children, RunCall, connection, insert, _has_key)
    return await descendants.create_counted(
        session, trees, [call.key for call in children], connection, create
    )


def _has_key(call: RunCall) -> bool:
    return call.key is not None


def _parent_id(registry: Registry) -> int | None:
    context = running.get()
    return None if context is None else context._parent_in(registry.db)


def _publishing(_: Session) -> asyncio.Lock:
    return asyncio.Lock()


async def _prepare(session: Session, bundles: Iterable[Bundle]) -> None:
    known = session.part(Definitions)
    for bundle in bundles:
        if bundle.needs:
            await session.part(Ceilings).check(bundle.needs)
        if not bundle.definitions.keys() <= known.keys():
            # Of many concurrent first dispatches, only one publishes.
            async with session.part(_publishing):
                if not bundle.definitions.keys() <= known.keys():
                    await session.dedicated.fetch(PUBLISH, codec.dump(bundle.rows()))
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
        run.definition, run.initial_state = call.bundle.definition.hash, call.payload
        if call.spend:
            created.setdefault("spent", []).append((number, call.spend))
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

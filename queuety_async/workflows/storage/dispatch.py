"""Create runs."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import asyncpg
import msgspec

from queuety_async.errors import InvalidTransition
from queuety_async.jobs.dispatch import all_or_none
from queuety_async.jobs.handler import Registry
from queuety_async.limits.ceilings import Ceilings, Need
from queuety_async.spend.owner import NOBODY, Owner, current_owner
from queuety_async.store.batcher import Batcher
from queuety_async.store.connections import LockTimeout, Queries
from queuety_async.store.database import AnyConnection, Session
from queuety_async.values import codec
from queuety_async.workflows.engine.definition import Definition
from queuety_async.workflows.engine.events import Start
from queuety_async.workflows.engine.first_moves import shared_first_move
from queuety_async.workflows.engine.move import Guards, Move
from queuety_async.workflows.engine.run import Run
from queuety_async.workflows.storage import descendants
from queuety_async.workflows.storage.commit import MovesDocument, document
from queuety_async.workflows.storage.descendants import DispatchedRun, Parent
from queuety_async.workflows.storage.planner import Definitions, MoveRequest, plan

CREATE = "SELECT run_ids, are_new FROM queuety.create_runs($1, $2, $3, $4)"
READ_HOLDERS = """
SELECT k.idempotency_key AS key, r.name, coalesce(r.account, k.account) AS account
FROM queuety.workflow_dispatch_keys AS k
LEFT JOIN LATERAL (SELECT name, account FROM queuety.run_status WHERE id = k.workflow_id) AS r ON true
WHERE k.idempotency_key = ANY ($1::text[])
"""
STORE_DEFINITIONS = "SELECT queuety.store_definitions($1)"


class Bundle:
    """A checked definition, with those of all the runs that it can start."""

    def __init__(self, definition: Definition, children: Iterable["Bundle"] = ()) -> None:
        definition.check()
        self.definition = definition
        self.definitions = {definition.hash: definition}
        self.needs: set[Need] = {
            need
            for work in definition.works()
            if (need := definition.resolve(work, "", "")[0].spec(work.handler, None).need).heavy_amounts()
        }
        for child in children:
            self.definitions |= child.definitions
            self.needs |= child.needs

    def rows(self) -> list[dict[str, Any]]:
        """Its rows of `queuety.definitions`."""
        columns = ("hash", "document", "name", "version", "is_machine", "is_durable", "limits")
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
    parent: Parent | None = None
    account: str | None = None
    is_detached: bool = False
    decode: Callable[[str], Any] = codec.decode
    """Reads the run's result."""
    digest: str | None = None
    """In the body of a durable function: the hash of the arguments."""


class NewRun(msgspec.Struct, omit_defaults=True, gc=False):
    """The columns of a run that no move changes, as `queuety.new_run` reads them."""

    definition: str
    initial_state: str
    idempotency_key: str | None = None
    tags: dict[str, str] | None = None
    trace: str | None = None
    parent_id: int | None = None
    root_id: int | None = None
    account: str | None = None
    inherited_trees: list[int] | None = None
    inherited_spend: int | None = None
    """What a fork's source had spent."""


class Creation(msgspec.Struct):
    """The argument of `queuety.create_runs`: the runs, and their first moves in the same order."""

    runs: list[NewRun]
    moves: MovesDocument


def _shared_inserts(session: Session) -> Batcher[tuple[Registry, RunCall], DispatchedRun]:
    return Batcher(
        session, lambda items: _create(items[0][0], session.dedicated, [call for _, call in items])
    )


def _shared_keyed_inserts(session: Session) -> Batcher[tuple[Registry, RunCall], DispatchedRun | None]:
    """Gives `None` for every run if an open transaction has one of their keys."""

    async def create(items: list[tuple[Registry, RunCall]]) -> Sequence[DispatchedRun | None]:
        try:
            return await _create(items[0][0], session.dedicated, [call for _, call in items], may_wait=False)
        except (LockTimeout, asyncpg.DeadlockDetectedError):
            return [None] * len(items)

    return Batcher(session, create)


async def dispatch_run(registry: Registry, call: RunCall) -> DispatchedRun:
    owner = current_owner(registry.db) or NOBODY
    if call.connection is not None or owner.parent is not None:
        # These may wait on a caller's transaction, so they share no insert.
        return (await dispatch_runs(registry, [call]))[0]
    session = registry.db.session
    await registry.publish_new_versions(session)
    await _check_ceilings(session, [call.bundle])
    call = with_origin(call, owner, registry.tracer and registry.tracer())
    if call.key is None:
        return await session.part(_shared_inserts).send((registry, call), len(call.payload))
    if (run := await session.part(_shared_keyed_inserts).send((registry, call), len(call.payload))) is None:
        [run] = await _create(registry, session, [call])
    if not run.is_new:
        await _refuse_runs_of_others(session, [call], [run])
    return run


async def dispatch_runs(
    registry: Registry, calls: Iterable[RunCall], connection: AnyConnection = None
) -> list[DispatchedRun]:
    session = registry.db.session
    await registry.publish_new_versions(session)
    owner, trace = current_owner(registry.db) or NOBODY, registry.tracer and registry.tracer()

    async def insert(queries: Queries, chunk: list[RunCall]) -> list[DispatchedRun]:
        await _check_ceilings(session, {call.bundle for call in chunk})
        chunk = [with_origin(call, owner, trace) for call in chunk]
        runs = await _create(registry, queries, chunk)
        await _refuse_runs_of_others(queries, chunk, runs)
        return runs

    if owner.parent is None:
        return await all_or_none(session, calls, RunCall, connection, insert, _has_key)
    calls = list(calls)
    children = [call for call in calls if isinstance(call, RunCall) and not call.is_detached]
    if not children or not all(isinstance(call, RunCall) for call in calls):
        return await all_or_none(session, calls, RunCall, connection, insert, _has_key)

    definitions = {call.bundle.definition.hash for call in children}
    parent = await descendants.read_parent(session, owner.parent, definitions)
    calls = [call if call.is_detached else msgspec.structs.replace(call, parent=parent) for call in calls]
    connection = calls[0].connection if connection is None else connection

    async def create(on: AnyConnection) -> list[DispatchedRun]:
        return await all_or_none(session, calls, RunCall, on, insert, _has_key)

    if not parent.trees:
        return await create(connection)
    joining = [position for position, call in enumerate(calls) if not call.is_detached]
    return await descendants.create_counted(session, parent.trees, joining, connection, create)


def with_origin(call: RunCall, owner: Owner, trace: str | None) -> RunCall:
    """The call with what it inherits from the place where it is dispatched."""
    if owner is NOBODY and trace is None:
        return call
    return msgspec.structs.replace(
        call, trace=trace, account=call.account or owner.account, tags=owner.tags_under(call.tags)
    )


def _has_key(call: RunCall) -> bool:
    return call.key is not None


async def _check_ceilings(session: Session, bundles: Iterable[Bundle]) -> None:
    for bundle in bundles:
        if bundle.needs:
            await session.part(Ceilings).check(bundle.needs)


async def _create(
    registry: Registry, queries: Queries, calls: list[RunCall], may_wait: bool = True
) -> list[DispatchedRun]:
    session, bundles = registry.db.session, {call.bundle for call in calls}
    definitions = {hash: each for bundle in bundles for hash, each in bundle.definitions.items()}
    session.part(Definitions).add(definitions)
    # It plans with these alone, since the session's cache may drop them before they are stored.
    moves = await _first_moves(queries, Definitions(session, definitions), registry.guards, calls)
    creation = Creation([_new_run(call) for call in calls], document(moves))
    # The database, not a cache, says whether it has the definitions: a dump may have been restored under us.
    text = codec.dump(creation)
    [reply] = await queries.fetch(CREATE, text, list(definitions), False, may_wait)
    if reply["run_ids"] is None:
        await store_definitions(session, bundles)
        [reply] = await queries.fetch(CREATE, text, list(definitions), True, may_wait)
    return list(map(DispatchedRun, reply["run_ids"], reply["are_new"]))


async def _first_moves(
    queries: Queries, definitions: Definitions, guards: Guards, calls: list[RunCall]
) -> list[Move]:
    shared: dict[tuple[Bundle, str], Move | None] = {}
    found: list[Move | MoveRequest] = []
    for call in calls:
        definition, alike = call.bundle.definition, (call.bundle, call.progress)
        # A run in an ancestor's tree makes its first move on a worker, where the tree can refuse it.
        starts = not (call.parent and call.parent.trees)
        if starts and alike not in shared:
            shared[alike] = shared_first_move(definition, call.progress, guards)
        if starts and (move := shared[alike]) is not None:
            found.append(move)
        else:
            run = Run(None, 0, definition.hash, call.progress, call.payload)
            found.append(MoveRequest(None, [Start()] if starts else [], run))
    await plan(queries, definitions, guards, [each for each in found if isinstance(each, MoveRequest)])
    moves = [each.decided() if isinstance(each, MoveRequest) else each for each in found]
    for move in moves:
        if move.progress.phase == "new":
            move.wake_in = 0
    return moves


async def _refuse_runs_of_others(queries: Queries, calls: list[RunCall], runs: list[DispatchedRun]) -> None:
    """A key must not give one account the run of another, or a durable function a result of another type."""
    found = [
        (call, run.id)
        for call, run in zip(calls, runs, strict=True)
        if not run.is_new and (call.bundle.definition.is_durable or call.account is not None)
    ]
    rows = await queries.fetch(READ_HOLDERS, [call.key for call, _ in found]) if found else []
    holders = {key: (name, account) for key, name, account in rows}
    for call, id in found:
        definition, (name, account) = call.bundle.definition, holders.get(call.key, (None, None))
        if call.account is not None and account not in (None, call.account):
            raise InvalidTransition(
                f"The idempotency key {call.key!r} belongs to a run of another account than "
                f"{call.account!r}. Put the account in the key."
            )
        if definition.is_durable and name not in (None, definition.name):
            raise InvalidTransition(
                f"The idempotency key {call.key!r} belongs to run {id} of {name!r}, "
                f"not to one of {definition.name!r}. Use another key."
            )


async def store_definitions(session: Session, bundles: Iterable[Bundle]) -> None:
    """Store those that are missing, and keep retention from all of them for more than an hour."""
    rows = {row["hash"]: row for bundle in bundles for row in bundle.rows()}
    await session.dedicated.fetch(STORE_DEFINITIONS, codec.dump(list(rows.values())))


def _new_run(call: RunCall) -> NewRun:
    run = NewRun(call.bundle.definition.hash, call.payload, call.key, call.tags, call.trace)
    run.account, run.inherited_spend = call.account, call.spend or None
    if (parent := call.parent) is not None:
        run.parent_id, run.root_id, run.inherited_trees = parent.id, parent.root_id, parent.trees
    return run

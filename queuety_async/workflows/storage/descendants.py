"""Count the runs that a step dispatches against its run's trees.

They are counted before they are created, on a connection of our own. Counted in the handler's transaction,
they would keep the trees locked against every other run in them until the handler ends.

There are two exceptions, which do count in the handler's transaction. One is a transaction that holds the
trees already, since our connection would wait for it. The other is one above READ COMMITTED, whose snapshot
would conflict with a count made elsewhere.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import asyncpg
import msgspec

from queuety_async.context import Context, ParentRun, running
from queuety_async.errors import BudgetExceeded, DatabaseUnavailable, InvalidTransition
from queuety_async.spend.charges import run_was_deleted
from queuety_async.store.connections import DedicatedConnection, Queries, SchemaConnection
from queuety_async.store.database import AnyConnection, Session
from queuety_async.workflows.engine.run import read_progress

READ_PARENT = """
SELECT coalesce(root_id, id) AS root_id, trees, status, definition, progress FROM queuety.runs WHERE id = $1
"""
FIND_KEYS = "SELECT count(*) FROM queuety.workflow_dispatch_keys WHERE idempotency_key = ANY ($1::text[])"
COUNT = "SELECT * FROM queuety.count_descendants($1, $2, may_wait_long => $3)"
READ_TRANSACTION = """
SELECT pg_current_xact_id()::text, current_setting('transaction_isolation') <> 'read committed'
"""
IS_OPEN = "SELECT pg_xact_status($1::text::xid8) = 'in progress'"
# The id of the transaction that wrote a run. It may be a savepoint's, which a rollback to that savepoint
# aborts. The row's xmin has only the low 32 bits, so the rest is taken from the outer transaction's id.
READ_WRITER = """
SELECT (top + ((xmin::text::bigint - top) & 4294967295))::text
FROM queuety.runs, (SELECT pg_current_xact_id()::text::bigint AS top) AS own WHERE id = $1
"""
NOTE_UNCOMMITTED = "INSERT INTO queuety.uncommitted_descendants VALUES ($1::text::xid8, $2, $3)"


class Parent(msgspec.Struct, frozen=True):
    """The run that a dispatching handler belongs to, with what it hands down."""

    id: int
    root_id: int
    trees: list[int] | None


class DispatchedRun(msgspec.Struct, frozen=True, gc=False):
    id: int
    is_new: bool
    """False if its idempotency key had this run already."""


Create = Callable[[], Awaitable[list[DispatchedRun]]]

_holds: WeakKeyDictionary[Context, dict[int, str]] = WeakKeyDictionary()
"""For each running handler, by outermost tree: the transaction that holds it."""


async def read_parent(session: Session, parent: ParentRun, definitions: set[str]) -> Parent:
    """The run that the handler belongs to, if the handler may start runs of these definitions."""
    run_id = parent.id
    if parent.is_own_step and parent.is_stopping:
        raise InvalidTransition(f"This step of run {run_id} was told to stop, so it can start no more runs.")
    for row in await session.dedicated.fetch(READ_PARENT, run_id):
        # A plain job goes on after its run has ended, within that run's limits.
        if parent.is_own_step and row["status"] in ("failed", "cancelled"):
            raise InvalidTransition(
                f"Run {run_id} has failed or was cancelled, so its steps can start no more runs."
            )
        # Hooks are exempt from limits, so one that starts its run over would go on for ever in a full tree.
        exceeded = read_progress(row["progress"]).exceeded
        if exceeded is not None and row["trees"] and row["definition"] in definitions:
            raise BudgetExceeded(
                exceeded.budget, exceeded.limit, exceeded.needed, f"to start run {run_id} over"
            )
        return Parent(run_id, row["root_id"], row["trees"])
    raise run_was_deleted(run_id)


async def note_hold(connection: SchemaConnection, trees: list[int]) -> None:
    """`connection` has counted against `trees`, so a transaction that is open there holds them."""
    if (context := running.get()) is not None and connection.connection.is_in_transaction():
        [(transaction, _)] = await connection.fetch(READ_TRANSACTION)
        _holds.setdefault(context, {})[trees[0]] = transaction


async def create_counted(
    session: Session, trees: list[int], keys: dict[int, str | None], given: AnyConnection, create: Create
) -> list[DispatchedRun]:
    """`create` runs, if the trees have room for the new ones among those that join them.

    `keys` has the position of each run that joins, and its idempotency key, if any.
    """
    if given is None:
        return await _count_ahead(session, trees, keys, session.dedicated, create)
    async with session.borrow(given) as connection:
        if connection.connection.is_in_transaction():
            [(transaction, has_one_snapshot)] = await connection.fetch(READ_TRANSACTION)
            if has_one_snapshot or transaction == _holder(trees):
                async with connection.transaction():
                    runs = await create()
                    _check(await connection.fetch(COUNT, trees, len(_joined(runs, keys)), True))
                await note_hold(connection, trees)
                return runs
        runs = await _count_ahead(session, trees, keys, connection, create)
        if (created := _joined(runs, keys)) and connection.connection.is_in_transaction():
            # The note is in the database, so it holds also if this process dies in the transaction.
            [(writer,)] = await connection.fetch(READ_WRITER, created[0])
            await session.dedicated.fetch(NOTE_UNCOMMITTED, writer, trees, len(created))
        return runs


def _joined(runs: list[DispatchedRun], keys: dict[int, str | None]) -> list[int]:
    """The ids of the new runs that have joined the trees."""
    return [runs[position].id for position in keys if runs[position].is_new]


async def _new_among(connection: Queries, keys: list[str | None]) -> int:
    named = list({key for key in keys if key is not None})
    taken: int = (await connection.fetch(FIND_KEYS, named))[0]["count"] if named else 0
    return keys.count(None) + len(named) - taken


async def _count_ahead(
    session: Session, trees: list[int], keys: dict[int, str | None], queries: Queries, create: Create
) -> list[DispatchedRun]:
    workflows = await _new_among(queries, list(keys.values()))
    await _count(session, trees, workflows)
    try:
        runs = await create()
    except DatabaseUnavailable:  # they may exist, so they stay counted
        raise
    except Exception:
        await _count(session, trees, -workflows)
        raise
    await _count(session, trees, min(0, len(_joined(runs, keys)) - workflows))
    return runs


async def _count(session: Session, trees: list[int], workflows: int) -> None:
    """Each try waits only briefly for a locked tree, so that other trees can use the connection between."""
    while workflows:
        with suppress(asyncpg.LockNotAvailableError):
            return _check(await session.part(_counting_connection).fetch(COUNT, trees, workflows, False))
        if (holder := _holder(trees)) is not None and (await session.dedicated.fetch(IS_OPEN, holder))[0][0]:
            raise InvalidTransition(
                "This step's open transaction holds the counters of its tree limit, so a dispatch "
                "outside it would wait for ever. Pass that transaction as connection=, or dispatch first."
            )
    return None


def _check(rows: list[Any]) -> None:
    """`rows` has one `queuety.tree_count`."""
    [count] = rows
    if not count["is_counted"]:
        raise BudgetExceeded(
            count["budget"], count["allowed"], int(count["needed"]), "for the runs that this step dispatches"
        )


def _holder(trees: list[int]) -> str | None:
    context = running.get()
    return None if context is None else _holds.get(context, {}).get(trees[0])


def _counting_connection(session: Session) -> Queries:
    """It is not from the pool, all of which handlers' transactions may have taken."""
    connection = DedicatedConnection(session.address)
    session.exits.push_async_callback(connection.close)
    return connection

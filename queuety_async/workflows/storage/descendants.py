"""Count the runs that a step dispatches against its run's trees.

The runs are made first, in a transaction or a savepoint. Before that ends they are counted, on a connection
of our own. Counted in the handler's transaction, they would keep the trees locked against every other run in
them until the handler ends. If the runs never commit, as when the process is killed, workers undo the count.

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
from queuety_async.errors import BudgetExceeded, InvalidTransition
from queuety_async.spend.charges import run_was_deleted
from queuety_async.store.connections import DedicatedConnection, LockTimeout, Queries, SchemaConnection
from queuety_async.store.database import AnyConnection, Session
from queuety_async.workflows.engine.run import read_progress

READ_PARENT = """
SELECT coalesce(root_id, id) AS root_id, trees, status, definition, progress FROM queuety.runs WHERE id = $1
"""
COUNT = "SELECT * FROM queuety.count_descendants($1, $2, $3::text::xid8)"
AWAIT_TREES = """
SELECT (queuety.count_in_trees($1, 0, 0, 0, true)).is_counted FROM set_config('lock_timeout', '100ms', true)
"""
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


class Parent(msgspec.Struct, frozen=True):
    """The run that a dispatching handler belongs to, with what it hands down."""

    id: int
    root_id: int
    trees: list[int] | None


class DispatchedRun(msgspec.Struct, frozen=True, gc=False):
    id: int
    is_new: bool
    """False if its idempotency key had this run already."""


Create = Callable[[AnyConnection], Awaitable[list[DispatchedRun]]]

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
    session: Session, trees: list[int], joining: list[int], given: AnyConnection, create: Create
) -> list[DispatchedRun]:
    """`create` runs if the trees have room for the new ones among those that join them.

    `joining` has the positions of the runs that join, which is all but the detached ones.
    """
    async with session.borrow(given) as connection:
        is_ours = not connection.connection.is_in_transaction()
        counts_itself = False
        if not is_ours:
            [(transaction, has_one_snapshot)] = await connection.fetch(READ_TRANSACTION)
            counts_itself = has_one_snapshot or transaction == _holder(trees)
        # In a caller's transaction, a deadlock is theirs to handle.
        retried = (_TreeIsLocked, asyncpg.DeadlockDetectedError) if is_ours else (_TreeIsLocked,)
        while True:
            with suppress(*retried):
                async with connection.transaction():
                    runs = await create(connection.connection if given is None else given)
                    new_ids = [runs[position].id for position in joining if runs[position].is_new]
                    if counts_itself:
                        _check(await connection.fetch(COUNT, trees, len(new_ids), None))
                    elif new_ids:
                        [(writer,)] = await connection.fetch(READ_WRITER, new_ids[0])
                        await _count_for(session, trees, len(new_ids), writer)
                if counts_itself:
                    await note_hold(connection, trees)
                return runs
            # The runs were rolled back, since whoever holds the tree may be waiting for one of their keys.
            await _wait_for_trees(session, trees)


class _TreeIsLocked(Exception):
    pass


async def _count_for(session: Session, trees: list[int], workflows: int, writer: str) -> None:
    try:
        _check(await session.part(_counting_connection).fetch(COUNT, trees, workflows, writer))
    except LockTimeout:
        raise _TreeIsLocked from None


async def _wait_for_trees(session: Session, trees: list[int]) -> None:
    """Each try waits only briefly, so that other trees can use the connection in between."""
    while True:
        if (holder := _holder(trees)) is not None and (await session.dedicated.fetch(IS_OPEN, holder))[0][0]:
            raise InvalidTransition(
                "This step's open transaction holds the counters of its tree limit, so a dispatch "
                "outside it would wait for ever. Pass that transaction as connection=, or dispatch first."
            )
        with suppress(LockTimeout):
            await session.part(_counting_connection).fetch(AWAIT_TREES, trees)
            return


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

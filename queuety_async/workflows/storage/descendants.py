"""Count the runs that a step dispatches against its run's trees.

They are counted ahead, on a connection of our own: in the handler's transaction, the trees would stay
locked against the handler's own charges, and against every other run below them. A transaction counts for
itself only if it holds the trees already, or keeps one snapshot, with which a count ahead would conflict.
"""

import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import asyncpg

from queuety_async.context import Context, running
from queuety_async.errors import BudgetExceeded, DatabaseUnavailable, InvalidTransition
from queuety_async.store.connections import DedicatedConnection, Queries, SchemaConnection
from queuety_async.store.database import AnyConnection, Session
from queuety_async.values import codec

READ_PARENT = """
SELECT coalesce(root_id, id), trees, tags::text, definition, error FROM queuety.runs
WHERE id = $1 AND status NOT IN ('failed', 'cancelled')
"""
FIND_KEYS = "SELECT count(*) FROM queuety.workflow_dispatch_keys WHERE idempotency_key = ANY ($1::text[])"
BRIEFLY = " FROM set_config('lock_timeout', '100ms', true)"
COUNT = "SELECT queuety.count_in_trees($1, 0, 0, $2, true, true)::text"
UNCOUNT_ROLLED_BACK = "SELECT queuety.uncount_rolled_back(true, $1)::text"
READ_TRANSACTION = """
SELECT pg_current_xact_id()::text, current_setting('transaction_isolation') <> 'read committed'
"""
IS_OPEN = "SELECT pg_xact_status($1::text::xid8) = 'in progress'"
# A savepoint has an id of its own, which a rollback to it aborts. A row keeps only the low 32 bits of that.
READ_WRITER = """
SELECT (top + ((xmin::text::bigint - top) & 4294967295))::text
FROM queuety.runs, (SELECT pg_current_xact_id()::text::bigint AS top) AS own WHERE id = $1
"""
NOTE_UNCOMMITTED = "INSERT INTO queuety.uncommitted_descendants VALUES ($1::text::xid8, $2, $3)"
TREE_VIOLATION = re.compile(r"(max_tree_\w+) is (\d+), but (\d+)")

Create = Callable[[], Awaitable[list[int]]]

_holds: WeakKeyDictionary[Context, dict[int, str]] = WeakKeyDictionary()
"""For each running handler, by outermost tree: the transaction that holds it."""


async def read_parent(
    session: Session, run_id: int, definitions: set[str]
) -> tuple[int, list[int] | None, dict[str, str]]:
    """The root, the trees and the tags that it gives to runs of these definitions."""
    for root_id, trees, tags, definition, error in await session.dedicated.fetch(READ_PARENT, run_id):
        # Hooks are exempt from limits, so one that starts its run over would go on for ever in a full tree.
        if trees and definition in definitions and (violation := TREE_VIOLATION.search(error or "")):
            budget, limit, needed = violation.groups()
            raise BudgetExceeded(budget, int(limit), int(needed), f"to start run {run_id} over")
        return root_id, trees, codec.decode(tags or "{}")
    raise InvalidTransition(f"Run {run_id} has failed or was cancelled, so its steps can start no more runs.")


async def note_hold(link: SchemaConnection, trees: list[int]) -> None:
    """`link` has counted against `trees`, so a transaction that is open there holds them."""
    if (context := running.get()) is not None and link.connection.is_in_transaction():
        [(transaction, _)] = await link.fetch(READ_TRANSACTION)
        _holds.setdefault(context, {})[trees[0]] = transaction


async def create_counted(
    session: Session, trees: list[int], keys: list[str | None], connection: AnyConnection, create: Create
) -> list[int]:
    """`create` a run for each of `keys`, if the trees have room for those that are `None` or not taken."""
    if connection is None:
        return await _count_ahead(session, trees, await _new_among(session.dedicated, keys), create)
    async with session.borrow(connection) as link:
        if link.connection.is_in_transaction():
            [(transaction, has_one_snapshot)] = await link.fetch(READ_TRANSACTION)
            if has_one_snapshot or transaction == _holder(trees):
                async with link.transaction():
                    ids = await create()
                    await _count(link.fetch, trees, sum(id > 0 for id in ids))
                await note_hold(link, trees)
                return ids
        ids = await _count_ahead(session, trees, await _new_among(link, keys), create)
        if (created := [id for id in ids if id > 0]) and link.connection.is_in_transaction():
            # The note is in the database, so it holds also if this process dies in the transaction.
            [(writer,)] = await link.fetch(READ_WRITER, created[0])
            await session.dedicated.fetch(NOTE_UNCOMMITTED, writer, trees, len(created))
        return ids


async def _new_among(link: Queries, keys: list[str | None]) -> int:
    named = list({key for key in keys if key is not None})
    return keys.count(None) + len(named) - ((await link.fetch(FIND_KEYS, named))[0][0] if named else 0)


async def _count_ahead(session: Session, trees: list[int], workflows: int, create: Create) -> list[int]:
    fetch = partial(_in_turn, session, trees)
    await _count(fetch, trees, workflows)
    try:
        ids = await create()
    except DatabaseUnavailable:  # they may exist, so they stay counted
        raise
    except Exception:
        await _count(fetch, trees, -workflows)
        raise
    await _count(fetch, trees, min(0, sum(id > 0 for id in ids) - workflows))
    return ids


async def _count(fetch: Callable[..., Awaitable[list[Any]]], trees: list[int], workflows: int) -> None:
    if workflows and (await fetch(COUNT, trees, workflows))[0][0] is not None:
        await fetch(UNCOUNT_ROLLED_BACK, trees[0])
        if (refusal := (await fetch(COUNT, trees, workflows))[0][0]) is not None:
            budget, limit, needed = codec.decode(refusal)
            raise BudgetExceeded(budget, limit, needed, "for the runs that this step dispatches")


async def _in_turn(session: Session, trees: list[int], sql: str, *args: object) -> list[Any]:
    """While somebody's transaction holds one tree, the others get their turns on the connection."""
    while True:
        with suppress(asyncpg.LockNotAvailableError):
            return await session.part(_counters).fetch(sql + BRIEFLY, *args)
        if (holder := _holder(trees)) is not None and (await session.dedicated.fetch(IS_OPEN, holder))[0][0]:
            raise InvalidTransition(
                "This step's open transaction holds the counters of its tree limit, so a dispatch "
                "outside it would wait for ever. Pass that transaction as connection=, or dispatch first."
            )


def _holder(trees: list[int]) -> str | None:
    context = running.get()
    return None if context is None else _holds.get(context, {}).get(trees[0])


def _counters(session: Session) -> Queries:
    """Handlers' transactions may have taken the whole pool."""
    line = DedicatedConnection(session.address)
    session.exits.push_async_callback(line.close)
    return line

"""Count the runs that a step dispatches against its run's trees.

They are counted ahead, on a connection of our own: in the handler's transaction, the trees would stay
locked against the handler's own charges, and against every other run below them.
"""

import re
from contextlib import suppress
from typing import Any

import asyncpg

from queuety_async import codec
from queuety_async.errors import BudgetExceeded, InvalidTransition
from queuety_async.store.database import AnyConnection, Session
from queuety_async.store.link import Line, Queries

READ_PARENT = """
SELECT coalesce(root_id, id), trees, tags::text, definition, error FROM queuety.runs
WHERE id = $1 AND status NOT IN ('failed', 'cancelled')
"""
FIND_KEYS = "SELECT count(*) FROM queuety.workflow_dispatch_keys WHERE idempotency_key = ANY ($1::text[])"
BRIEFLY = " FROM set_config('lock_timeout', '100ms', true)"
COUNT = "SELECT queuety.count_in_trees($1, 0, 0, $2, true, true)::text" + BRIEFLY
UNCOUNT_ROLLED_BACK = "SELECT queuety.uncount_rolled_back(true, $1)::text" + BRIEFLY
READ_TRANSACTION = "SELECT pg_current_xact_id()::text"
NOTE_UNCOMMITTED = "INSERT INTO queuety.uncommitted_descendants VALUES ($1::text::xid8, $2, $3)"
TREE_VIOLATION = re.compile(r"(max_tree_\w+) is (\d+), but (\d+)")


async def read_parent(
    session: Session, run_id: int, definitions: set[str]
) -> tuple[int, list[int] | None, dict[str, str]]:
    """The root, the trees and the tags that it gives to runs of these definitions."""
    for root_id, trees, tags, definition, error in await session.line.fetch(READ_PARENT, run_id):
        # Hooks are exempt from limits, so one that starts its run over would go on for ever in a full tree.
        if trees and definition in definitions and (violation := TREE_VIOLATION.search(error or "")):
            budget, limit, needed = violation.groups()
            raise BudgetExceeded(budget, int(limit), int(needed), f"to start run {run_id} over")
        return root_id, trees, codec.decode(tags or "{}")
    raise InvalidTransition(f"Run {run_id} has failed or was cancelled, so its steps can start no more runs.")


async def count(session: Session, trees: list[int], keys: list[str | None], connection: AnyConnection) -> int:
    """Count a run for each of `keys` that is `None` or not taken yet, and return how many those are."""
    named = list({key for key in keys if key is not None})
    taken = 0
    if named and connection is None:
        [(taken,)] = await session.line.fetch(FIND_KEYS, named)
    elif named:
        async with session.link(connection) as link:
            [(taken,)] = await link.fetch(FIND_KEYS, named)
    workflows = keys.count(None) + len(named) - taken
    refusal = await _in_turn(session, COUNT, trees, workflows)
    if refusal is not None:
        await _in_turn(session, UNCOUNT_ROLLED_BACK, trees[0])
        refusal = await _in_turn(session, COUNT, trees, workflows)
    if refusal is not None:
        budget, limit, needed = codec.decode(refusal)
        raise BudgetExceeded(budget, limit, needed, "for the runs that this step dispatches")
    return workflows


async def uncount(session: Session, trees: list[int], workflows: int) -> None:
    if workflows > 0:
        await _in_turn(session, COUNT, trees, -workflows)


async def uncount_on_rollback(
    session: Session, trees: list[int], workflows: int, connection: AnyConnection
) -> None:
    """The note is in the database, so it holds also if this process dies in the transaction."""
    if not workflows or connection is None:
        return
    async with session.link(connection) as link:
        if link.connection.is_in_transaction():
            [(transaction,)] = await link.fetch(READ_TRANSACTION)
            await session.line.fetch(NOTE_UNCOMMITTED, transaction, trees, workflows)


async def _in_turn(session: Session, sql: str, *args: object) -> Any:
    """While somebody's transaction holds one tree, the others get their turns on the connection."""
    while True:
        with suppress(asyncpg.LockNotAvailableError):
            return (await session.part(_counters).fetch(sql, *args))[0][0]


def _counters(session: Session) -> Queries:
    """Handlers' transactions may have taken the whole pool."""
    line = Line(session.address)
    session.exits.push_async_callback(line.close)
    return line

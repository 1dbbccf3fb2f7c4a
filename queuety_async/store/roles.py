"""Run our statements in a handler's transaction, although the handler has switched to another role.

Row-level security needs such a switch, and the role that it switches to seldom has rights on our schema.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio
import asyncpg

from queuety_async.store.connections import ROLLBACK_TIMEOUT, SchemaConnection

# If the role in use can't write our tables, this goes back to the one that the connection began with, and
# gives the role that it left. The schema's name is $1. If $2 is false, the change outlasts the transaction.
# OFFSET 0 has the role read before it is changed.
LEAVE_ROLE = """(
    SELECT CASE WHEN set_config('role', NULL, $2) IS NOT NULL THEN role END FROM (
        SELECT current_setting('role') AS role
        FROM pg_namespace AS n JOIN pg_class AS c ON c.relnamespace = n.oid
        WHERE current_setting('role') <> 'none' AND n.nspname = $1 AND c.relname = 'jobs'
            AND NOT (has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'DELETE'))
        OFFSET 0
    ) AS before
) AS role_left"""


async def return_to_role(connection: SchemaConnection, role: str | None) -> None:
    if role is not None:
        await connection.fetch("SELECT set_config('role', $1, true)", role)


@asynccontextmanager
async def with_our_rights(connection: SchemaConnection) -> AsyncIterator[None]:
    [row] = await connection.fetch(f"SELECT {LEAVE_ROLE}", connection.address.schema, True)
    try:
        yield
    finally:
        # A handler that survives a cancellation must not go on with more rights than it chose.
        with anyio.fail_after(ROLLBACK_TIMEOUT, shield=True), suppress(asyncpg.InFailedSQLTransactionError):
            await return_to_role(connection, row["role_left"])

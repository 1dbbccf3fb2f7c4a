"""Refuse to upgrade while a process of 0.1.0 can be seen to use the schema.

0.1.0 can't run beside a later release. One of its processes that is missed here does no harm: the upgrade
drops the functions through which it would claim, settle or dispatch, so each such call fails.
"""

import asyncio

from queuety_async.errors import SchemaMismatch
from queuety_async.store.connections import SchemaConnection

LOOKS = 5
PAUSE_BETWEEN_LOOKS = 0.2
MOST_NAMED = 10

# A process of 0.1.0 that opens meanwhile waits for this lock, and then reads that it is too old.
HOLD_BACK_OPENINGS = "LOCK TABLE queuety.schema_version"
# A worker that was killed still has its lease for a while, but no connection.
FIND_WORKERS = """
SELECT format('worker %s (process %s on %s)', id, pid, host) FROM queuety.workers
WHERE status <> 'stopped' AND lease_until > queuety.now()
    AND backend_pid IN (SELECT pid FROM pg_stat_activity)
ORDER BY id
"""
# A web process has no lease, so it is known by the last statement on one of its connections. A connection
# from the user's own pool has no name of ours, and counts only if it has called a function of ours. Newer
# code that waits to upgrade has touched only the version and the lock. A pooler keeps connections open after
# their processes have gone, so behind one only recent statements count.
FIND_CONNECTIONS = r"""
SELECT format('connection %s (of %s, from %s)', pid, usename, coalesce(host(client_addr), 'a local socket'))
FROM pg_stat_activity
WHERE datname = current_database() AND pid <> pg_backend_pid()
    AND query ~ ('"' || $1 || '"\.'
        || CASE WHEN application_name = 'queuety' THEN '' ELSE '(?!dispatch\()\w+\(' END)
    AND query !~ '\.(schema_version|migration)\M'
    AND (NOT $2 OR state_change > clock_timestamp() - interval '30 seconds')
ORDER BY pid
"""


async def refuse_beside_0_1_0(connection: SchemaConnection) -> None:
    address = connection.address
    await connection.run_script(HOLD_BACK_OPENINGS)
    # The connections of a process that has just exited take a moment to go.
    for _ in range(LOOKS):
        await connection.fetch("SELECT pg_stat_clear_snapshot()")
        workers = await connection.fetch(FIND_WORKERS)
        found = workers or await connection.fetch(FIND_CONNECTIONS, address.schema, address.is_pooled)
        if not found:
            return
        await asyncio.sleep(PAUSE_BETWEEN_LOOKS)
    names = ", ".join(name for (name,) in found[:MOST_NAMED])
    if len(found) > MOST_NAMED:
        names += f" and {len(found) - MOST_NAMED} more"
    advice = "Stop every process of 0.1.0, and try again."
    if not workers:
        advice += " If a pooler has kept a connection open, end it with pg_terminate_backend()."
    raise SchemaMismatch(
        f"The schema {address.schema!r} can't be upgraded while queuety-async 0.1.0 uses it: {names}. "
        + advice
    )

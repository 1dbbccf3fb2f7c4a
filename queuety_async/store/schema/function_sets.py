"""Install and drop function sets.

A function set is all that one release's `sql/internal` creates: functions, views and types, whose names end
in its checksum. Sets stand side by side. The public views and `dispatch()` call into the newest of them.
"""

from queuety_async.store.connections import SchemaConnection
from queuety_async.store.sql_source import Source

# The timeouts that an administrator has set are meant for queries, and would end the wait for our turn. Once
# it has come, we wait only briefly for a table, and give everything up if this process freezes.
LOCK_SCHEMA = """
SET LOCAL statement_timeout = 0;
SET LOCAL lock_timeout = 0;
SET LOCAL idle_in_transaction_session_timeout = '30s';
SELECT pg_advisory_xact_lock(hashtext('queuety.migration'), 0);
SET LOCAL lock_timeout = '2s';
SET LOCAL check_function_bodies = off;
"""
IS_OUTDATED = """
SELECT FROM queuety.function_sets
WHERE serves_public AND (schema_version, release) > ($1::integer, $2::integer[])
"""
STOP_SERVING_PUBLIC = "UPDATE queuety.function_sets SET serves_public = false WHERE serves_public"
RECORD = """
INSERT INTO queuety.function_sets (checksum, schema_version, release, serves_public) VALUES ($1, $2, $3, $4)
ON CONFLICT (checksum) DO UPDATE SET serves_public = excluded.serves_public
"""
FORGET_OLDER = "DELETE FROM queuety.function_sets WHERE schema_version < $1 RETURNING checksum"
# Each object was made after all that it depends on, so the last one made is the first to go. Nothing is
# dropped with CASCADE, which would silently take along whatever a user has built on it.
LIST_DROPS = """
SELECT statement FROM (
    SELECT oid, pronamespace, proname, format('DROP FUNCTION %s', oid::regprocedure) FROM pg_proc
    UNION ALL
    SELECT oid, relnamespace, relname, format('DROP VIEW %s', oid::regclass) FROM pg_class WHERE relkind = 'v'
    UNION ALL
    SELECT t.oid, typnamespace, typname, format('DROP TYPE %s', t.oid::regtype)
    FROM pg_type AS t LEFT JOIN pg_class AS c ON c.oid = typrelid WHERE relkind = 'c' OR typtype = 'e'
) AS objects (id, namespace, name, statement)
WHERE namespace = (SELECT oid FROM pg_namespace WHERE nspname = $1) AND name ~ ('_' || $2 || '$')
ORDER BY id DESC
"""


async def lock_schema(connection: SchemaConnection) -> None:
    """Be the only one who changes the schema, until the transaction ends."""
    await connection.run_script(LOCK_SCHEMA)


async def install(connection: SchemaConnection, source: Source) -> None:
    """Add this code's set. It takes over the public views, unless they belong to a newer release."""
    serves_public = not await connection.fetch(IS_OUTDATED, source.version, source.release)
    script = [source.internal_script()]
    if serves_public:
        script += [*(each.text for each in source.public), STOP_SERVING_PUBLIC]
    await connection.connection.execute(source.render("\n;\n".join(script), connection.address.schema))
    await connection.fetch(RECORD, source.checksum, source.version, source.release, serves_public)


async def drop_older_than(connection: SchemaConnection, schema_version: int) -> None:
    """Drop the sets of code that a migration shuts out, so that it fails at its next call."""
    for (checksum,) in await connection.fetch(FORGET_OLDER, schema_version):
        await drop(connection, checksum)


async def drop(connection: SchemaConnection, checksum: str) -> None:
    if statements := await connection.fetch(LIST_DROPS, connection.address.schema, checksum):
        await connection.connection.execute(";\n".join(statement for (statement,) in statements))

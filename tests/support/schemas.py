"""Let one test after another use one schema, since installing and dropping it takes longer than most tests.

Between tests, a schema is emptied, loses the test's own tables, and has its clock put back. If a test has
changed it in any other way, it is dropped.
"""

import secrets
from contextlib import asynccontextmanager

import asyncpg

from queuety_async.testing.environment import drop_schema, open_on
from queuety_async.worker.running.failures import _conflict_counter

# Any change to an object, or to who may use it, writes its row in the catalog anew. Statistics count too,
# since they change the plans.
DESCRIBE = """
SELECT ARRAY(
    SELECT concat(oid, '/', xmin, '/', reltuples)
    FROM pg_class WHERE relnamespace = $1::text::regnamespace
    UNION ALL SELECT concat(oid, '/', xmin) FROM pg_proc WHERE pronamespace = $1::text::regnamespace
        AND proname <> 'now'
    UNION ALL SELECT concat(oid, '/', xmin) FROM pg_namespace WHERE nspname = $1
    UNION ALL SELECT concat(count(*)) FROM pg_depend JOIN pg_class AS c ON c.oid = refobjid
        WHERE relnamespace = $1::text::regnamespace
    ORDER BY 1)
"""
READ_VERSIONS = "SELECT v::text, checksum FROM {0}.schema_version AS v, {0}.function_sets"
LIST_RESETS = """
SELECT format(CASE relkind WHEN 'r' THEN 'DELETE FROM %s' ELSE 'SELECT setval(%L, 1, false)' END,
    oid::regclass)
FROM pg_class WHERE relnamespace = $1::text::regnamespace AND relkind IN ('r', 'S')
    AND relname NOT IN ('schema_version', 'function_sets', 'safe_fingerprint')
"""
LIST_TABLES = """
SELECT ARRAY(
    SELECT oid::regclass::text FROM pg_class WHERE relnamespace = to_regnamespace($1) AND relkind = 'r')
"""
# DELETE leaves a table as large as it was, and its size changes the plans.
LIST_LARGE = """
SELECT ARRAY(
    SELECT DISTINCT coalesce(indrelid, oid)::regclass::text
    FROM pg_class LEFT JOIN pg_index ON indexrelid = oid
    WHERE relnamespace = $1::text::regnamespace AND pg_relation_size(oid) > 100000)
"""
READ_CLOCK = "SELECT pg_get_functiondef('{0}.now'::regproc)"
FIRST_ROWS = "INSERT INTO {0}.clock DEFAULT VALUES; INSERT INTO {0}.recovery VALUES ('epoch')"


class ReusedSchema:
    def __init__(self, dsn):
        self._dsn = dsn
        self._name = self._tables = self._when_new = self._unmoved_clock = None

    @asynccontextmanager
    async def environment(self, app):
        """Like `testing.isolated(app)`."""
        name, self._name = self._name, None
        is_new = name is None
        name = name or f"queuety_test_{secrets.token_hex(6)}"
        try:
            async with open_on(app, self._dsn, name) as environment:
                if is_new:
                    async with self._connect() as connection:
                        self._when_new = await _describe(connection, name)
                        self._tables = set(await connection.fetchval(LIST_TABLES, name))
                        self._unmoved_clock = await connection.fetchval(READ_CLOCK.format(name))
                yield environment
            async with self._connect() as connection:
                if added := set(await connection.fetchval(LIST_TABLES, name)) - self._tables:
                    await connection.execute(f"DROP TABLE {', '.join(added)} CASCADE")
                if await _describe(connection, name) == self._when_new:
                    if large := await connection.fetchval(LIST_LARGE, name):
                        await connection.execute(f"TRUNCATE {', '.join(large)} CASCADE")
                        self._when_new = await _describe(connection, name)
                    await _empty(connection, name)
                    await connection.execute(self._unmoved_clock)
                    self._name = name
        finally:
            if self._name is None:
                await drop_schema(self._dsn, name)

    @asynccontextmanager
    async def _connect(self):
        connection = await asyncpg.connect(self._dsn)
        try:
            yield connection
        finally:
            await connection.close()


async def _describe(connection, name):
    try:
        return await connection.fetchval(DESCRIBE, name), await connection.fetch(READ_VERSIONS.format(name))
    except (asyncpg.InvalidSchemaNameError, asyncpg.SyntaxOrAccessError):
        return None


async def _empty(connection, name):
    resets = [statement for (statement,) in await connection.fetch(LIST_RESETS, name)]
    await connection.execute(";".join([*resets, FIRST_ROWS.format(name)]))
    _conflict_counter.cache_clear()  # It goes by the ids of jobs, which now begin again.

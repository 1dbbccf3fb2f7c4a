"""Bring the schema to where this code can use it, in one transaction."""

import asyncio
from pathlib import Path

import asyncpg

from queuety_async.errors import SchemaMismatch
from queuety_async.store.connections import LockTimeout, SchemaConnection
from queuety_async.store.schema import function_sets, grants
from queuety_async.store.schema.old_processes import refuse_beside_0_1_0
from queuety_async.store.schema.versions import VERSION_OF_0_1_0, Installed, not_ready, read_installed
from queuety_async.store.sql_source import SQL, Source, read_source

TRIES = 30
PAUSE_BETWEEN_TRIES = 0.5

CREATE_VERSION = """
CREATE TABLE queuety.schema_version (version integer NOT NULL, oldest_code integer NOT NULL);
INSERT INTO queuety.schema_version VALUES (0, 1);
"""
# A view keeps the columns that it reads from being changed, and users' own views and grants keep ours from
# being dropped. So while migrations run, each public view is one with the same columns that reads nothing.
DETACH_VIEWS = """
SELECT format('CREATE OR REPLACE VIEW %I.%I AS SELECT %s', nspname, relname, string_agg(
    format('NULL::%s %s AS %I', format_type(atttypid, atttypmod),
        'COLLATE ' || nullif(attcollation, 0)::regcollation, attname),
    ', ' ORDER BY attnum))
FROM pg_namespace AS n JOIN pg_class AS c ON relnamespace = n.oid JOIN pg_attribute ON attrelid = c.oid
WHERE nspname = $1 AND relkind = 'v' AND relname = ANY ($2::name[]) AND attnum > 0
GROUP BY nspname, relname
"""


async def prepare_schema(connection: SchemaConnection, *, migrate: bool, folder: Path = SQL) -> None:
    """Make sure that this code can use the schema. Any number of processes may do so at once."""
    source = read_source(folder)
    schema = connection.address.schema
    try:
        installed = await read_installed(connection, source)
        if installed.is_ready_for(source):
            return
        if not migrate:
            raise not_ready(schema, installed, source)
        await _install_between_transactions(connection, source)
    except asyncpg.InsufficientPrivilegeError as error:
        raise SchemaMismatch(
            f"This role can't install or upgrade the schema {schema!r}: {error.message}. "
            "Run `queuety migrate` as the schema's owner, and grant this role the use of its tables."
        ) from error
    except asyncpg.DuplicateTableError as error:
        raise SchemaMismatch(
            f"Can't install the schema {schema!r}: {error}. Give Queuety a schema of its own."
        ) from error
    except asyncpg.DependentObjectsStillExistError as error:
        raise SchemaMismatch(
            f"Can't upgrade the schema {schema!r}, because something of yours is built on its internals: "
            f"{error.detail}. Drop that, and build it again on the public views."
        ) from error


async def _install_between_transactions(connection: SchemaConnection, source: Source) -> None:
    """Each try waits only briefly for a table, because all other work queues up behind that wait."""
    for tries_left in reversed(range(TRIES)):
        try:
            async with connection.transaction():
                await _install(connection, source)
            return
        except (LockTimeout, asyncpg.LockNotAvailableError, asyncpg.DeadlockDetectedError) as error:
            if not tries_left:
                raise SchemaMismatch(
                    f"A long transaction keeps the schema {connection.address.schema!r} from being upgraded."
                ) from error
            await asyncio.sleep(PAUSE_BETWEEN_TRIES)


async def _install(connection: SchemaConnection, source: Source) -> None:
    await function_sets.lock_schema(connection)
    installed = await read_installed(connection, source)
    if installed.is_ready_for(source):
        return  # another process got there first
    if installed.version is None:
        await _create_schema(connection, installed)
        await _migrate(connection, source, after=0)
        await function_sets.install(connection, source)
        return
    if installed.version == VERSION_OF_0_1_0:
        await refuse_beside_0_1_0(connection)
    await grants.act_as_owner(connection)
    before = await grants.read_objects(connection)
    if installed.version < source.version:
        await _detach_views(connection, source)
        if installed.version > VERSION_OF_0_1_0:
            await function_sets.drop_older_than(connection, source.oldest_code)
        await _migrate(connection, source, after=installed.version)
    await function_sets.install(connection, source)
    await grants.extend_to_new_objects(connection, before)


async def _create_schema(connection: SchemaConnection, installed: Installed) -> None:
    [(encoding,)] = await connection.fetch("SELECT current_setting('server_encoding')")
    if encoding != "UTF8":
        raise SchemaMismatch(f"The database's encoding is {encoding}. Use one made with ENCODING 'UTF8'.")
    if not installed.has_schema:
        await connection.run_script(f'CREATE SCHEMA "{connection.address.schema}"')
    await connection.run_script(CREATE_VERSION)


async def _detach_views(connection: SchemaConnection, source: Source) -> None:
    views = [each.name for each in source.public if each.kind == "VIEW"]
    for (statement,) in await connection.fetch(DETACH_VIEWS, connection.address.schema, views):
        await connection.connection.execute(statement)


async def _migrate(connection: SchemaConnection, source: Source, after: int) -> None:
    script = [text for number, text in source.migrations.items() if number > after]
    script.append(
        f"UPDATE queuety.schema_version SET version = {source.version}, oldest_code = {source.oldest_code}"
    )
    schema = connection.address.schema
    await connection.connection.execute(source.render_migration("\n;\n".join(script), schema))

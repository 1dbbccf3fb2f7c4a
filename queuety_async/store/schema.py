"""Install, upgrade and check the schema."""

import asyncio
import re
from pathlib import Path

import asyncpg

from queuety_async.errors import SchemaMismatch
from queuety_async.store.connections import SchemaConnection
from queuety_async.store.sql_source import SQL, Source, read_source

# A migration that older code can't work with says so in a line `-- oldest code: N`.
OLDEST_CODE = re.compile(r"^-- oldest code: (\d+)$", re.MULTILINE)
TRIES = 30

READ_VERSION = "SELECT version, oldest_code FROM queuety.schema_version"
FIND_SET = "SELECT FROM queuety.function_sets WHERE checksum = $1"
FIND = """
SELECT EXISTS (SELECT FROM pg_namespace WHERE nspname = $1),
    EXISTS (
        SELECT FROM pg_namespace AS n JOIN pg_class AS c ON relnamespace = n.oid
        JOIN pg_attribute ON attrelid = c.oid
        WHERE nspname = $1 AND relname = 'schema_version' AND attname = 'oldest_code')
"""
CREATE_VERSION = """
CREATE TABLE queuety.schema_version (version integer NOT NULL, oldest_code integer NOT NULL);
INSERT INTO queuety.schema_version VALUES (0, 1);
"""


async def prepare_schema(link: SchemaConnection, *, migrate: bool, folder: Path = SQL) -> None:
    """Make sure that this code can use the schema. An upgrade is one transaction, under a lock."""
    source = read_source(folder)
    schema = link.address.schema
    version = await _usable_version(link, source.version)
    if version >= source.version and await link.fetch(FIND_SET, source.checksum):
        return
    if not migrate:
        found = f"is at version {version}" if version else "is not installed"
        raise SchemaMismatch(
            f"The schema {schema!r} {found}, and this code needs version {source.version}. "
            "Run `queuety migrate`."
        )
    for tries_left in reversed(range(TRIES)):
        try:
            async with link.transaction():
                await _upgrade(link, source)
        except (asyncpg.LockNotAvailableError, asyncpg.DeadlockDetectedError) as error:
            if not tries_left:
                raise SchemaMismatch(
                    f"A long transaction keeps the schema {schema!r} from being upgraded."
                ) from error
            await asyncio.sleep(0.5)
        except (asyncpg.InsufficientPrivilegeError, asyncpg.DuplicateTableError) as error:
            raise SchemaMismatch(
                f"Can't install the schema {schema!r}: {error}. Use an empty schema that this role owns."
            ) from error
        else:
            return


async def _usable_version(link: SchemaConnection, code_version: int) -> int:
    [(_, is_installed)] = await link.fetch(FIND, link.address.schema)
    if not is_installed:
        return 0
    [(version, oldest_code)] = await link.fetch(READ_VERSION)
    if oldest_code > code_version:
        raise SchemaMismatch(
            f"The schema {link.address.schema!r} is at version {version}, which needs code of schema version "
            f"{oldest_code} or later; this is {code_version}. Upgrade queuety-async."
        )
    return int(version)


async def _upgrade(link: SchemaConnection, source: Source) -> None:
    await link.fetch("SELECT pg_advisory_xact_lock(hashtext('queuety.migration'), 0)")
    version = await _usable_version(link, source.version)
    if version >= source.version and await link.fetch(FIND_SET, source.checksum):
        return
    [(encoding,)] = await link.fetch("SELECT current_setting('server_encoding')")
    if encoding != "UTF8":
        raise SchemaMismatch(f"The database's encoding is {encoding}. Use one made with ENCODING 'UTF8'.")
    # Waiting long for a table would stall every worker queued behind the wait.
    script = ["SET LOCAL lock_timeout = '2s'; SET LOCAL check_function_bodies = off"]
    [(has_schema, _)] = await link.fetch(FIND, link.address.schema)
    if not has_schema:
        script.append(f'CREATE SCHEMA "{link.address.schema}"')
    if version == 0:
        script.append(CREATE_VERSION)
    for text in (text for number, text in source.migrations.items() if number > version):
        script.append(text)
        script += [f"UPDATE queuety.schema_version SET oldest_code = {n}" for n in OLDEST_CODE.findall(text)]
    script += [source.internal_script(), *(each.text for each in source.public)]
    script.append(f"INSERT INTO queuety.function_sets VALUES ('{source.checksum}') ON CONFLICT DO NOTHING")
    script.append(f"UPDATE queuety.schema_version SET version = greatest(version, {source.version})")
    await link.connection.execute(source.render("\n;\n".join(script), link.address.schema))

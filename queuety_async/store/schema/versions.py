"""Find out what is installed, and whether this code can use it."""

from dataclasses import dataclass

from queuety_async.errors import SchemaMismatch
from queuety_async.store.connections import SchemaConnection
from queuety_async.store.sql_source import Source

VERSION_OF_0_1_0 = 1

READ_VERSION = "SELECT version, oldest_code FROM queuety.schema_version"
FIND_SCHEMA = """
SELECT EXISTS (SELECT FROM pg_namespace WHERE nspname = $1),
    EXISTS (
        SELECT FROM pg_namespace AS n JOIN pg_class AS c ON relnamespace = n.oid
        JOIN pg_attribute ON attrelid = c.oid
        WHERE nspname = $1 AND relname = 'schema_version' AND attname = 'oldest_code')
"""
# The catalog is asked, and not the table function_sets, so that a role needs no further grant to open an app.
FIND_FUNCTIONS = """
SELECT FROM pg_proc JOIN pg_namespace AS n ON pronamespace = n.oid
WHERE nspname = $1 AND proname = ANY ($2::name[]) LIMIT 1
"""


@dataclass(frozen=True)
class Installed:
    has_schema: bool
    version: int | None = None
    """The number of the last migration that has run, or `None` if none has."""
    has_functions: bool = False
    """Whether this code's own function set is there."""

    def is_ready_for(self, source: Source) -> bool:
        return self.has_functions and self.version is not None and self.version >= source.version


async def read_installed(connection: SchemaConnection, source: Source) -> Installed:
    """Raises `SchemaMismatch` if the schema has moved on to where this code can't follow."""
    schema = connection.address.schema
    [(has_schema, has_tables)] = await connection.fetch(FIND_SCHEMA, schema)
    if not has_tables:
        return Installed(has_schema)
    if not (rows := await connection.fetch(READ_VERSION)):
        raise SchemaMismatch(f"The schema {schema!r} has no version. Is it still being restored from a dump?")
    [(version, oldest_code)] = rows
    if oldest_code > source.version:
        raise SchemaMismatch(
            f"The schema {schema!r} is at version {version}, which needs code of schema version "
            f"{oldest_code} or later; this is {source.version}. Upgrade queuety-async."
        )
    names = [f"{each.name}_{source.checksum}" for each in source.internal if each.kind == "FUNCTION"]
    return Installed(has_schema, version, bool(await connection.fetch(FIND_FUNCTIONS, schema, names)))


def not_ready(schema: str, installed: Installed, source: Source) -> SchemaMismatch:
    if installed.version is None:
        problem = f"is not installed, and this code needs version {source.version}"
    elif installed.version < source.version:
        problem = f"is at version {installed.version}, and this code needs version {source.version}"
    else:
        problem = f"lacks the functions of this release of queuety-async (set {source.checksum})"
    return SchemaMismatch(f"The schema {schema!r} {problem}. Run `queuety migrate` with this release.")

"""Use an asyncpg connection that caches named statements, although it goes through a pooler.

That is how SQLAlchemy's settings for PgBouncer leave it. Only SQLAlchemy's own statements get unique names.
One that asyncpg names may be missing from the next transaction's server, or clash with another client's.
"""

from typing import Any

from queuety_async.store.address import Connection
from queuety_async.store.drivers.adapter import Adapter

LIST_NAMED = "SELECT ARRAY(SELECT quote_ident(name) FROM pg_prepared_statements)"


async def is_behind_pooler(connection: Connection) -> bool:
    """A pooler makes up the process id that it tells its client. This asks without preparing a statement."""
    return (
        await connection.execute(f"SELECT WHERE pg_backend_pid() = {connection.get_server_pid()}")
        != "SELECT 1"
    )


class PooledAsyncpg(Adapter):
    """It must be in a transaction, which keeps it on one server."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def fetch(self, sql: str, *args: Any, timeout: float | None = None) -> list[Any]:
        # Even for an unnamed statement, asyncpg looks up array types with named statements of its own. So we
        # let it do that, remove those from the server, and make it forget them.
        await self._connection.reload_schema_state()
        try:
            before = await self._named_statements()
            await self._connection.prepare(sql, name="")
            if added := await self._named_statements() - before:
                await self.execute("; ".join(f"DEALLOCATE {name}" for name in added))
            return await (await self._connection.prepare(sql, name="")).fetch(*args, timeout=timeout)
        finally:
            if not self.is_closed():
                await self._connection.reload_schema_state()

    async def _named_statements(self) -> set[str]:
        return set(await (await self._connection.prepare(LIST_NAMED, name="")).fetchval())

    async def execute(self, sql: str) -> object:
        return await self._connection.execute(sql)

    def is_in_transaction(self) -> bool:
        return self._connection.is_in_transaction()

    def is_closed(self) -> bool:
        return self._connection.is_closed()

    def terminate(self) -> None:
        self._connection.terminate()

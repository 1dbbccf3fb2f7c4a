"""Run our statements on a psycopg connection, sync or async. Imported only when one is passed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import asyncpg
import psycopg
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq import TransactionStatus
from psycopg.rows import RowMaker
from psycopg.types.datetime import TimestamptzLoader
from psycopg.types.string import TextLoader

from queuety_async.store.drivers.adapter import Adapter
from queuety_async.store.drivers.calling_thread import run_blocking


class Row(tuple[Any, ...]):
    """Like asyncpg's record, it is read by a column's name or by its place."""

    places: dict[str, int]

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(self.places[key] if isinstance(key, str) else key)

    def keys(self) -> Iterator[str]:
        return iter(self.places)


def _rows(cursor: Any) -> RowMaker[Row]:
    places = {column.name: place for place, column in enumerate(cursor.description or ())}

    def make(values: Sequence[Any]) -> Row:
        row = Row(values)
        row.places = places
        return row

    return make


class Psycopg(Adapter):
    def __init__(self, connection: psycopg.Connection[Any] | psycopg.AsyncConnection[Any]) -> None:
        self._connection = connection

    async def fetch(self, sql: str, *args: Any, timeout: float | None = None) -> list[Any]:
        values = [self._as_text(each) for each in args] or None
        with self._as_asyncpg_errors():
            if isinstance(self._connection, psycopg.Connection):
                return await run_blocking(partial(_fetch_blocking, self._connection, sql, values))
            async with psycopg.AsyncRawCursor(self._connection, row_factory=_rows) as cursor:
                _read_as_asyncpg_does(cursor)
                await cursor.execute(sql, values, prepare=False)
                return await cursor.fetchall() if cursor.description is not None else []

    async def execute(self, sql: str) -> object:
        return await self.fetch(sql)

    def is_in_transaction(self) -> bool:
        # Unless it is in autocommit, psycopg begins a transaction with the next statement.
        connection = self._connection
        return not connection.autocommit or connection.info.transaction_status != TransactionStatus.IDLE

    def is_closed(self) -> bool:
        return self._connection.closed

    def terminate(self) -> None:
        """psycopg closes a connection that it has lost, and another thread may still be using this one."""

    def _as_text(self, value: object) -> str | None:
        """psycopg sends a string with no type, so the server infers the type, as it does for asyncpg."""
        if value is None or isinstance(value, str):
            return value
        value = list(value) if isinstance(value, tuple) else value
        text = Transformer().get_dumper(value, PyFormat.TEXT).dump(value)
        return None if text is None else bytes(text).decode()

    @contextmanager
    def _as_asyncpg_errors(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            if error.sqlstate is None:
                raise asyncpg.InterfaceError(str(error)) from error
            found = error.diag
            fields = {
                "C": error.sqlstate,
                "M": found.message_primary,
                "D": found.message_detail,
                "H": found.message_hint,
                "n": found.constraint_name,
            }
            raise asyncpg.PostgresError.new({key: text for key, text in fields.items() if text}) from error


def _fetch_blocking(connection: psycopg.Connection[Any], sql: str, values: list[Any] | None) -> list[Any]:
    with psycopg.RawCursor(connection, row_factory=_rows) as cursor:
        _read_as_asyncpg_does(cursor)
        cursor.execute(sql, values, prepare=False)
        return cursor.fetchall() if cursor.description is not None else []


def _read_as_asyncpg_does(cursor: psycopg.RawCursor[Row] | psycopg.AsyncRawCursor[Row]) -> None:
    """JSON stays text, and times keep their zone, whatever a framework has set on the connection."""
    for name, loader in (("json", TextLoader), ("jsonb", TextLoader), ("timestamptz", TimestamptzLoader)):
        cursor.adapters.register_loader(name, loader)

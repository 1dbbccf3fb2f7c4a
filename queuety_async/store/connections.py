"""One connection, as our queries use it: in our schema, and with our errors."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from typing import Any, Protocol

import anyio
import asyncpg

from queuety_async.errors import DatabaseBusy, DatabaseUnavailable, SchemaMismatch
from queuety_async.store.address import DRIVER_ERRORS, Address, Connection, close
from queuety_async.store.sql_source import in_schema

LOST = (
    OSError,
    asyncpg.PostgresConnectionError,
    asyncpg.AdminShutdownError,
    asyncpg.CrashShutdownError,
    asyncpg.IdleInTransactionSessionTimeoutError,
    # asyncpg raises this when it has read the server's final error, but not yet the end of the stream.
    asyncpg.InternalClientError,
)
# What a statement of ours raises when the schema, or this release's set of functions, has gone.
OUTDATED = (
    asyncpg.UndefinedFunctionError,
    asyncpg.UndefinedTableError,
    asyncpg.UndefinedObjectError,
    asyncpg.InvalidSchemaNameError,
    # A prepared statement knows its parameters' types by numbers, which change when the types are made again.
    asyncpg.InternalServerError,
)
# The server has ended one statement, for a timeout, a cancel or a lack of memory. The connection is sound.
GIVEN_UP = (
    asyncpg.QueryCanceledError,
    asyncpg.LockNotAvailableError,
    asyncpg.OutOfMemoryError,
    asyncpg.ConfigurationLimitExceededError,
)
UNTIMED_TRANSACTION = ("BEGIN ISOLATION LEVEL READ COMMITTED", "COMMIT", "ROLLBACK")
# A process that freezes or is cut off before its COMMIT must not keep its locks.
TRANSACTION = (
    f"{UNTIMED_TRANSACTION[0]}; SET LOCAL idle_in_transaction_session_timeout = '10s'",
    *UNTIMED_TRANSACTION[1:],
)
SAVEPOINT = ("SAVEPOINT queuety", "RELEASE queuety", "ROLLBACK TO queuety; RELEASE queuety")
SNAPSHOT = ("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY", "COMMIT", "ROLLBACK")
ALWAYS_READ_COMMITTED = "SET default_transaction_isolation = 'read committed'"
ROLLBACK_TIMEOUT = 5
READ_ONLY = "The server is a standby, or the connection is read-only."


class LockTimeout(DatabaseBusy):
    """Another transaction held a lock for longer than the statement would wait."""


def is_outage(error: BaseException) -> bool:
    """Whether any other statement would have failed too. One that the server gave up on may be to blame."""
    return isinstance(error, DatabaseUnavailable) and not isinstance(error, DatabaseBusy)


class Queries(Protocol):
    async def fetch(self, sql: str, *args: Any) -> list[Any]: ...


class SchemaConnection:
    def __init__(self, address: Address, connection: Connection, *, is_callers: bool = False) -> None:
        self._is_callers = is_callers
        self.address = address
        self.connection = connection
        self.needs_begin = address.needs_begin

    async def fetch(self, sql: str, *args: Any, timeout: float | None = None) -> list[Any]:
        sql = in_schema(sql, self.address.schema)
        try:
            return await self._fetch(sql, args, timeout)
        except OUTDATED as error:
            if self.address.restore_functions is None:
                raise
            had_gone = await self.address.restore_functions()
            if not self.connection.is_in_transaction():
                # Even if they had not gone, since a restore or another process may just have put them back.
                if not self._is_callers:
                    await self.connection.reload_schema_state()
                return await self._fetch(sql, args, timeout)
            if had_gone:
                raise SchemaMismatch(
                    f"This release's functions had gone from the schema {self.address.schema!r}, and are "
                    "installed again. Try again in a new transaction."
                ) from error
            raise

    async def _fetch(self, sql: str, args: tuple[Any, ...], timeout: float | None) -> list[Any]:
        try:
            if self.needs_begin and not self.connection.is_in_transaction():
                async with self.transaction():
                    return await self.connection.fetch(sql, *args, timeout=timeout)
            return await self.connection.fetch(sql, *args, timeout=timeout)
        except DRIVER_ERRORS as error:
            self._raise_if_unavailable(error)
            raise

    @contextmanager
    def our_errors(self) -> Iterator[None]:
        """For calls that go straight to the driver."""
        try:
            yield
        except DRIVER_ERRORS as error:
            self._raise_if_unavailable(error)
            raise

    async def run_script(self, sql: str) -> None:
        await self.connection.execute(in_schema(sql, self.address.schema))

    def snapshot(self) -> AbstractAsyncContextManager[None]:
        """A transaction in which all reads see the same moment."""
        return self.transaction(SNAPSHOT)

    @asynccontextmanager
    async def transaction(self, statements: tuple[str, str, str] = TRANSACTION) -> AsyncIterator[None]:
        """A READ COMMITTED transaction, or a savepoint inside one that is open."""
        try:
            is_nested = self.connection.is_in_transaction()
            # asyncpg's own transactions can't nest in one that plain SQL began.
            begin, commit, rollback = SAVEPOINT if is_nested else statements
            try:
                with self.our_errors():
                    await self.connection.execute(begin)
                yield
            except BaseException:
                await self._roll_back(rollback)
                raise
            with self.our_errors():
                await self.connection.execute(commit)
        except DRIVER_ERRORS as error:
            # The block may have used another connection, whose errors say nothing about this one.
            if self.is_closed or isinstance(error, asyncpg.DiskFullError):
                self._raise_if_unavailable(error)
            raise

    async def _roll_back(self, statement: str) -> None:
        with suppress(*DRIVER_ERRORS):
            with anyio.move_on_after(ROLLBACK_TIMEOUT, shield=True):
                await self.connection.execute(statement)
                return
            self.connection.terminate()  # The server is silent, and this rolls back too.

    @property
    def is_closed(self) -> bool:
        try:
            return self.connection.is_closed()
        except asyncpg.InterfaceError:  # A pool has taken its dead connection back.
            return True

    def _raise_if_unavailable(self, error: BaseException) -> None:
        if isinstance(error, LOST) or self.is_closed:
            self._terminate()
            lost = self.address.unavailable("Lost the connection to", error)
            raise DatabaseUnavailable(f"{lost} (what was being written may or may not be stored)") from error
        if isinstance(error, asyncpg.ReadOnlySQLTransactionError):
            if not self._is_callers:
                # It would stay read-only, while a new connection may reach the primary.
                self._terminate()
            raise self.address.unavailable("Can't write to", error, READ_ONLY) from error
        if isinstance(error, asyncpg.DiskFullError):
            raise self.address.unavailable("Can't write to", error, "Its disk is full.") from error
        if isinstance(error, GIVEN_UP):
            kind = LockTimeout if isinstance(error, asyncpg.LockNotAvailableError) else DatabaseBusy
            is_aborted = self._is_callers and self.connection.is_in_transaction()
            raise kind(
                f"PostgreSQL at {self.address.host} gave up on a statement: {error.message.rstrip('.')}. It "
                f"stored nothing. {'Roll your transaction back, and try' if is_aborted else 'Try'} again."
            ) from error

    def _terminate(self) -> None:
        with suppress(asyncpg.InterfaceError):
            self.connection.terminate()


class DedicatedConnection:
    """A connection kept for one purpose: opened on first use, and again after it is lost."""

    def __init__(self, address: Address, timeout: float = 60) -> None:
        self._address = address
        self.timeout = timeout
        """After this long with no answer, the connection counts as lost."""
        self._current: SchemaConnection | None = None
        self._in_use = asyncio.Lock()

    @property
    def is_open(self) -> bool:
        return self._if_open() is not None

    @property
    def is_free(self) -> bool:
        """Whether a statement would be sent at once."""
        return not self._in_use.locked() and self.is_open

    def _if_open(self) -> SchemaConnection | None:
        return None if self._current is None or self._current.is_closed else self._current

    async def open(self) -> None:
        """Connect now, before other connections can use up the server's limit."""
        if not self.is_open:
            await self.fetch("SELECT")

    async def fetch(self, sql: str, *args: Any) -> list[Any]:
        async with self._in_use:
            current = self._if_open() or SchemaConnection(self._address, await self._address.connect())
            self._current = current
            try:
                if current.needs_begin and not self._address.is_pooled:
                    # This must go outside a transaction. If it fails, the next statement tries it again.
                    with current.our_errors():
                        await current.connection.execute(ALWAYS_READ_COMMITTED, timeout=self.timeout)
                    current.needs_begin = False
                return await current.fetch(sql, *args, timeout=self.timeout)
            except asyncio.CancelledError:
                # Its next query would wait for the cancellation, for ever if the server is silent.
                self.cut()
                raise

    def cut(self) -> None:
        if self._current is not None:
            self._current.connection.terminate()

    async def close(self) -> None:
        if self._current is not None:
            await close(self._current.connection)

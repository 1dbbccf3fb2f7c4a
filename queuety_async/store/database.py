"""An app's database: its settings, and what is open on each event loop."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import anyio
import asyncpg

from queuety_async.context import running
from queuety_async.errors import DatabaseUnavailable
from queuety_async.store.address import (
    CLOSE_TIMEOUT,
    DRIVER_ERRORS,
    LIMIT_PAUSE,
    NOT_PRIMARY,
    Address,
    Pool,
    TooManyConnections,
)
from queuety_async.store.connections import DedicatedConnection, SchemaConnection
from queuety_async.store.drivers.given import AnyConnection as AnyConnection
from queuety_async.store.drivers.given import driver_connection
from queuety_async.store.roles import with_our_rights
from queuety_async.store.supervisor import Supervisor, Work

T = TypeVar("T")


REFUSALS_TO_WAIT_THROUGH = 40


@dataclass
class Settings:
    dsn: str | None = field(repr=False)
    schema: str
    pool: Pool | None = None
    listen_dsn: str | None = field(default=None, repr=False)
    pool_size: int = 10
    migrate: bool = True


class Session:
    """The connections and tasks of an app that is open on one event loop."""

    def __init__(
        self,
        settings: Settings,
        address: Address,
        direct_address: Address,
        pool: Pool,
        supervisor: Supervisor,
    ) -> None:
        self.settings = settings
        self.address = address
        self.direct_address = direct_address
        """The address that passes no pooler, if there is one. The listener and the lease use it."""
        self.pool = pool
        self.dedicated = DedicatedConnection(address)
        """For short statements that wait on no user's transaction, however busy the pool is."""
        self.in_handlers: set[int] = set()
        """The `id()` of each connection or SQLAlchemy session that `transaction()` has given to a handler."""
        self.resources: Any = None
        self.exits = AsyncExitStack()
        self.users = 0
        self.pid = os.getpid()
        self._parts: dict[Callable[[Session], Any], Any] = {}
        self._supervisor = supervisor
        self._on_close: list[Callable[[], None]] = []
        self._expected_writes: set[asyncio.Future[None]] = set()

    def part(self, make: Callable[["Session"], T]) -> T:
        """The one `make(session)` of this session, such as a cache or a batcher."""
        part: T | None = self._parts.get(make)
        if part is None:
            part = self._parts[make] = make(self)
        return part

    def spawn(self, work: Work) -> None:
        """Run `work()` in the background until it returns or the session closes, and again if it crashes.

        It has neither its caller's context variables nor its caller's cancellation.
        """
        self._supervisor.spawn(work)

    def on_close(self, callback: Callable[[], None]) -> None:
        """Call this once the background tasks have stopped, to fail the callers that still wait for them."""
        self._on_close.append(callback)

    def borrow(self, connection: AnyConnection = None) -> AbstractAsyncContextManager[SchemaConnection]:
        """`async with` gives the caller's connection, or else one from the pool."""
        if id(connection) in self.in_handlers:
            return self._borrow_from_handler(connection)
        return Borrowed(self.address, self.pool, connection)

    @asynccontextmanager
    async def _borrow_from_handler(self, given: AnyConnection) -> AsyncIterator[SchemaConnection]:
        async with Borrowed(self.address, self.pool, given) as connection, with_our_rights(connection):
            yield connection

    def expect_write(self) -> asyncio.Future[None]:
        """For a write that its caller doesn't wait for. `fetch` waits for the result, and so sees it."""
        write: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._expected_writes.add(write)
        write.add_done_callback(self._expected_writes.discard)
        return write

    async def fetch(self, sql: str, *args: Any) -> list[Any]:
        if self._expected_writes:
            await asyncio.wait(self._expected_writes)
        async with self.borrow() as connection:
            while True:
                # The loser of a deadlock has stored nothing, and the winner can now finish.
                with suppress(asyncpg.DeadlockDetectedError):
                    return await connection.fetch(sql, *args)

    async def close(self) -> None:
        try:
            await self._supervisor.close()
        finally:
            for callback in self._on_close:
                callback()
        await self.dedicated.close()
        if self.pool is not self.settings.pool:
            await close_pool(self.pool)


class Borrowed:
    def __init__(self, address: Address, pool: Pool, connection: AnyConnection = None) -> None:
        self._address = address
        self._pool = pool
        self._given = connection
        self._taken: Any = None

    async def __aenter__(self) -> SchemaConnection:
        if self._given is not None:
            return SchemaConnection(self._address, await driver_connection(self._given), is_callers=True)
        own, refusals = self._pool, 0
        while self._taken is None:
            self._pool = self._address.pool_to_use(own)
            try:
                self._taken = await acquire(self._address, self._pool)
            except TooManyConnections:
                # The server has no new connection to give, so wait for one that the process has already.
                if (refusals := refusals + 1) > REFUSALS_TO_WAIT_THROUGH:
                    raise
                await asyncio.sleep(LIMIT_PAUSE / 5)
        return SchemaConnection(self._address, self._taken)

    async def __aexit__(self, *_: object) -> None:
        if self._taken is not None:
            await release(self._pool, self._taken)


async def acquire(address: Address, pool: Pool) -> Any:
    # A pool of the user's may have connected to a standby during a failover, and would stay there.
    for _ in range(pool.get_max_size() + 1):
        try:
            connection = await pool.acquire()
        except DRIVER_ERRORS as error:
            raise address.unavailable("Can't connect to", error) from error
        if not address.has_left_primary(connection):
            return connection
        connection.terminate()
    raise address.unavailable("Can't use", NOT_PRIMARY)


async def release(pool: Pool, connection: Any) -> None:
    try:
        await pool.release(connection, timeout=5)
    except DRIVER_ERRORS:
        return  # The pool has dropped the connection, and the work on it is done.


async def open_pool(address: Address, size: int) -> Pool:
    async def reset(_: object) -> None:
        """We leave no session state behind, so a release needs no round trip."""

    pool = await asyncpg.create_pool(min_size=0, max_size=size, connect=address.connect_for_pool, reset=reset)
    address.share_limit_with(pool)
    return pool


async def close_pool(pool: Pool, patience: float = 2) -> None:
    """Connections that are in use get `patience` seconds to come back."""
    is_in_use = pool.get_idle_size() < pool.get_size()
    try:
        await asyncio.wait_for(pool.close(), patience if is_in_use else CLOSE_TIMEOUT)
    except DRIVER_ERRORS:
        pool.terminate()


class Database:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._sessions: dict[asyncio.AbstractEventLoop, Session] = {}
        self._opening: dict[asyncio.AbstractEventLoop, asyncio.Event] = {}

    @property
    def is_open(self) -> bool:
        return bool(self._sessions)

    def open_loops(self) -> list[asyncio.AbstractEventLoop]:
        """The loops on which this process has the app open, without those of a parent that forked it."""
        pid = os.getpid()
        return [loop for loop, session in list(self._sessions.items()) if session.pid == pid]

    @property
    def session(self) -> Session:
        try:
            return self._sessions[asyncio.get_running_loop()]
        except KeyError:
            context: Any = running.get()
            if context is not None and context._is_body:
                raise context._unrecorded_call() from None
            raise DatabaseUnavailable(
                "The app is not open on this event loop. Use `async with app:`."
            ) from None

    async def fetch(self, sql: str, *args: Any) -> list[Any]:
        return await self.session.fetch(sql, *args)

    async def open(self, prepare: Callable[[Session], Coroutine[Any, Any, None]]) -> None:
        """Open on this loop, or count one more user of what is open."""
        loop = asyncio.get_running_loop()
        while opened := self._opening.get(loop):
            await opened.wait()
        if loop in self._sessions:
            self._sessions[loop].users += 1
            return
        opened = self._opening[loop] = asyncio.Event()
        try:
            settings = self.settings
            address = Address.of(settings.dsn, settings.schema, settings.pool)
            await address.probe()
            direct_address = address.direct(settings.listen_dsn) if settings.listen_dsn else address
            if settings.pool is not None:
                address.share_limit_with(settings.pool)
            pool = settings.pool or await open_pool(address, settings.pool_size)
            session = Session(settings, address, direct_address, pool, await Supervisor.start())
            session.users = 1
            self._sessions[loop] = session
            try:
                await prepare(session)
            except BaseException:
                await self.close()
                raise
        finally:
            del self._opening[loop]
            opened.set()

    async def close(self) -> None:
        session = self.session
        session.users -= 1
        if session.users == 0:
            try:
                await session.exits.aclose()
            finally:
                del self._sessions[asyncio.get_running_loop()]
                with anyio.CancelScope(shield=True):
                    await session.close()

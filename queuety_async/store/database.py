"""An app's database: its settings, and what is open on each event loop."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias, TypeVar

import anyio
import asyncpg

from queuety_async.errors import DatabaseUnavailable, InvalidDefinition
from queuety_async.store.address import CLOSE_TIMEOUT, DRIVER_ERRORS, Address, Connection, Pool
from queuety_async.store.connections import DedicatedConnection, SchemaConnection
from queuety_async.store.supervisor import Supervisor, Work

T = TypeVar("T")


class _DriverConnection(Protocol):
    def is_in_transaction(self) -> bool: ...


class _SqlAlchemyConnection(Protocol):
    def commit(self) -> Awaitable[None]: ...


AnyConnection: TypeAlias = _DriverConnection | _SqlAlchemyConnection | None
"""An asyncpg connection, or a SQLAlchemy `AsyncSession` or `AsyncConnection`."""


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

    def __init__(self, settings: Settings, address: Address, pool: Pool, supervisor: Supervisor) -> None:
        self.settings = settings
        self.address = address
        self.pool = pool
        self.dedicated = DedicatedConnection(address)
        """For short statements that wait on no user's transaction, however busy the pool is."""
        self.resources: Any = None
        self.exits = AsyncExitStack()
        self.users = 0
        self._parts: dict[Callable[[Session], Any], Any] = {}
        self._supervisor = supervisor
        self._on_close: list[Callable[[], None]] = []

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

    def borrow(self, connection: AnyConnection = None) -> "Borrowed":
        """`async with` gives a link on the caller's connection, or else on one from the pool."""
        return Borrowed(self.address, self.pool, connection)

    async def fetch(self, sql: str, *args: Any) -> list[Any]:
        async with self.borrow() as link:
            return await link.fetch(sql, *args)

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
            return SchemaConnection(self._address, await driver_connection(self._given))
        try:
            self._taken = await self._pool.acquire()
        except DRIVER_ERRORS as error:
            raise self._address.unavailable("Can't connect to", error) from error
        return SchemaConnection(self._address, self._taken)

    async def __aexit__(self, *_: object) -> None:
        if self._taken is not None:
            try:
                await self._pool.release(self._taken, timeout=5)
            except DRIVER_ERRORS:
                return  # the pool has dropped the connection, and the work on it is done


async def driver_connection(given: Any) -> Connection:
    if isinstance(given, asyncpg.Connection):
        return given
    if hasattr(given, "sync_session") or hasattr(given, "sync_connection"):
        from queuety_async.store.sqlalchemy import begun_connection

        return await begun_connection(given)
    raise InvalidDefinition(
        "connection= takes an asyncpg connection, or a SQLAlchemy AsyncSession or AsyncConnection, "
        f"not a {type(given).__name__}."
    )


async def open_pool(address: Address, size: int) -> Pool:
    async def reset(_: object) -> None:
        """We leave no session state behind, so a release needs no round trip."""

    return await asyncpg.create_pool(min_size=0, max_size=size, connect=address.connect, reset=reset)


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

    @property
    def session(self) -> Session:
        try:
            return self._sessions[asyncio.get_running_loop()]
        except KeyError:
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
            pool = settings.pool or await open_pool(address, settings.pool_size)
            session = Session(settings, address, pool, await Supervisor.start())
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

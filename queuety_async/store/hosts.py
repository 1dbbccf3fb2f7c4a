"""The two ways to open a connection: to the hosts of a URL, or to wherever the user's pool connects."""

import asyncio
from contextlib import AsyncExitStack, suppress
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import anyio
import asyncpg

from queuety_async.store.keepalive import SocketConnection
from queuety_async.store.url import CONNECT_TIMEOUT

if TYPE_CHECKING:
    Pool: TypeAlias = asyncpg.Pool[Any]
else:
    Pool = asyncpg.Pool

DRIVER_ERRORS = (OSError, asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError)
HEAD_START = 0.5
"""The seconds for which a host is tried alone, before the next one is tried beside it."""


class Hosts(Protocol):
    async def connect(self, **options: Any) -> SocketConnection: ...


async def _connect(arguments: dict[str, Any], options: dict[str, Any]) -> SocketConnection:
    connection: SocketConnection = await asyncpg.connect(
        **arguments, **options, connection_class=SocketConnection
    )
    return connection


class UrlHosts:
    """The first host to accept a connection wins, so a silent one delays the others by only a moment."""

    def __init__(self, targets: list[dict[str, Any]]) -> None:
        self._targets = targets

    async def connect(self, **options: Any) -> SocketConnection:
        if len(self._targets) == 1:
            return await _connect(self._targets[0], options)
        opened: list[SocketConnection] = []
        errors: list[Exception] = []

        async def attempt(target: dict[str, Any], failed: anyio.Event) -> None:
            try:
                opened.append(await _connect(target, options))
            except (*DRIVER_ERRORS, ValueError) as error:
                errors.append(error)
                failed.set()
            else:
                self._targets = [target, *(other for other in self._targets if other is not target)]
                attempts.cancel_scope.cancel()

        try:
            async with anyio.create_task_group() as attempts:
                for target in self._targets:
                    attempts.start_soon(attempt, target, failed := anyio.Event())
                    with anyio.move_on_after(HEAD_START):
                        await failed.wait()
            if opened:
                return opened.pop(0)
        finally:
            for unused in opened:
                unused.terminate()
        # A server's own refusal, such as a wrong password, says more than a host that is down.
        raise max(errors, key=lambda error: isinstance(error, asyncpg.PostgresError))


class PoolHosts:
    """Connects with the host and the credentials that the user's pool last connected with.

    A worker needs connections that handlers can't use up, and its lease needs one on another thread. The
    pool's own `connect=` can't make those: it is not public, and it may work only on the pool's event loop.
    """

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._loop: asyncio.AbstractEventLoop
        self._targets: list[dict[str, Any]] = []

    async def connect(self, **options: Any) -> SocketConnection:
        if not self._targets:
            # The first connection is made as the app opens, which is on the pool's own loop.
            self._loop = asyncio.get_running_loop()
            await self._ask_pool(reconnect=False)
        try:
            return await self._connect_as_before(options)
        except asyncpg.TooManyConnectionsError:
            raise
        except DRIVER_ERRORS as error:
            # A token may have expired, or the primary may have moved. The pool knows how to find out.
            try:
                async with asyncio.timeout(CONNECT_TIMEOUT / 4):
                    asking = asyncio.run_coroutine_threadsafe(self._ask_pool(reconnect=True), self._loop)
                    await asyncio.wrap_future(asking)
            except DRIVER_ERRORS:
                raise error from None
        return await self._connect_as_before(options)

    async def _connect_as_before(self, options: dict[str, Any]) -> SocketConnection:
        *preferred, last = self._targets
        async with asyncio.timeout(CONNECT_TIMEOUT / 2):
            for target in preferred:
                with suppress(ConnectionError, asyncpg.InvalidAuthorizationSpecificationError):
                    return await _connect(target, options)
            return await _connect(last, options)

    async def _ask_pool(self, *, reconnect: bool) -> None:
        """asyncpg tells a query logger where and how its connection was opened."""
        pool = self._pool
        logged: asyncio.Queue[Any] = asyncio.Queue()
        async with AsyncExitStack() as held:
            if reconnect:
                # A pool opens a new connection only when it has room for one, and none is idle.
                if pool.get_size() == pool.get_max_size():
                    (await pool.acquire()).terminate()
                for _ in range(pool.get_idle_size()):
                    await held.enter_async_context(pool.acquire())
            connection = await held.enter_async_context(pool.acquire())
            with connection.query_logger(logged.put_nowait):
                await connection.execute("SELECT")
        query = await logged.get()
        given = query.conn_params
        if isinstance(query.conn_addr, str):
            host, _, port = query.conn_addr.rpartition("/.s.PGSQL.")
        else:
            host, port = query.conn_addr
        target = {
            name: getattr(given, name)
            for name in ("user", "password", "database", "server_settings", "krbsrvname", "gsslib")
        } | {"host": host, "port": int(port), "ssl": given.ssl or False}
        target["direct_tls"] = given.ssl_negotiation == "direct"
        # A TLS context makes TLS a must, so where it was only preferred, a plain connection is tried next.
        may_be_plain = given.ssl and given.sslmode.name in ("allow", "prefer")
        self._targets = [target, target | {"ssl": False}] if may_be_plain else [target]

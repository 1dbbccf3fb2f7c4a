"""Where the database is, and how to connect to it."""

import asyncio
import os
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import asyncpg

from queuety_async.errors import DatabaseUnavailable, InvalidDefinition
from queuety_async.store.hosts import DRIVER_ERRORS, Hosts, Pool, PoolHosts, UrlHosts
from queuety_async.store.keepalive import Connection, Keepalive
from queuety_async.store.url import CONNECT_TIMEOUT, DSN_FORM, parse_url

__all__ = [
    "CLOSE_TIMEOUT",
    "DRIVER_ERRORS",
    "LIMIT_PAUSE",
    "NOT_PRIMARY",
    "Address",
    "Connection",
    "Pool",
    "TooManyConnections",
    "checked_schema",
    "close",
]

CLOSE_TIMEOUT = 0.25
"""Short, since a worker that must exit on time closes several connections to a peer that may be silent."""
LIMIT_PAUSE = 0.25
"""The seconds between attempts to connect while the server has no connection to give."""
TRIES_AT_LIMIT = 12
NO_DSN = (
    "No database is configured. Pass a DSN or set QUEUETY_DSN; "
    "for development, `queuety db start` starts a local one and prints its DSN."
)
NOT_PRIMARY = "it is a standby or is read-only, so it takes no writes. Use the primary."
POOL_ADVICE = (
    "Queuety opens its own connections with the pool's host and credentials. "
    "If only the pool can connect, also pass a DSN."
)
PROBE = """
SELECT pg_backend_pid() AS pid, current_setting('transaction_isolation') AS isolation,
    current_setting('transaction_read_only')::boolean AS is_read_only
"""


class TooManyConnections(DatabaseUnavailable):
    """The role, the database or the server is at its limit of connections."""


def checked_schema(schema: str) -> str:
    if not isinstance(schema, str) or not re.fullmatch(r"[A-Za-z0-9_-]{1,48}", schema):
        raise InvalidDefinition(f"schema must be 1 to 48 letters, digits, '_' or '-', not {schema!r}.")
    return schema


@dataclass
class Address:
    schema: str
    host: str
    _hosts: Hosts = field(repr=False)
    _advice: str = ""
    _connect_timeout: float = CONNECT_TIMEOUT
    _keepalive: Keepalive = field(default_factory=Keepalive)
    _session_attributes: str | None = None
    _has_one_host: bool = True
    is_pooled: bool = False
    """Whether a pooler or another proxy answers in the server's place."""
    needs_begin: bool = False
    """Whether the default isolation is above READ COMMITTED, so that each statement needs its own BEGIN."""
    _pools: dict[Pool, asyncio.AbstractEventLoop] = field(default_factory=dict, repr=False)
    restore_functions: Callable[[], Awaitable[bool]] | None = field(default=None, repr=False)
    """Installs our SQL functions again if they have gone, and says whether they had."""
    _pools_wait_until: float = 0.0
    _has_met_limit: bool = False
    _was_primary: bool = False

    @classmethod
    def of(cls, dsn: str | None, schema: str, pool: Pool | None = None) -> "Address":
        if pool is not None and not dsn:
            return cls(schema, "the pool's host", PoolHosts(pool), POOL_ADVICE)
        dsn = (dsn or os.environ.get("QUEUETY_DSN", "")).strip()
        if not dsn:
            raise DatabaseUnavailable(NO_DSN)
        url = parse_url(dsn)
        return cls(
            schema,
            url.hosts,
            UrlHosts(url.targets),
            url.advice,
            url.connect_timeout,
            url.keepalive,
            url.session_attributes,
            len(url.targets) == 1,
        )

    def direct(self, dsn: str) -> "Address":
        """Another way to the same database, which the user says passes no pooler."""
        return replace(
            Address.of(dsn, self.schema),
            needs_begin=self.needs_begin,
            _was_primary=self._was_primary,
        )

    def share_limit_with(self, pool: Pool) -> None:
        """Have `pool` give up an idle connection whenever the server has no other to give."""
        self._pools = {each: loop for each, loop in self._pools.items() if not each.is_closing()}
        self._pools[pool] = asyncio.get_running_loop()

    def pool_to_use(self, own: Pool) -> Pool:
        """Once the server has refused a connection, another pool's idle one is preferred to a new one."""
        if self._has_met_limit and not own.get_idle_size():
            return next((pool for pool in self._pools if pool.get_idle_size() and not pool.is_closing()), own)
        return own

    async def connect(self) -> Connection:
        """At the server's limit, the new connection takes the place of a pool's idle one."""
        # The pools may have none idle at this moment, so it tries several times.
        for _ in range(TRIES_AT_LIMIT if self._pools else 0):
            with suppress(TooManyConnections):
                return await self._connect()
            self._pools_wait_until = time.monotonic() + 4 * LIMIT_PAUSE
            self.free_idle_connection()
            await asyncio.sleep(LIMIT_PAUSE)
        return await self._connect()

    async def connect_for_pool(self, *_: object, **__: object) -> Connection:
        try:
            if time.monotonic() < self._pools_wait_until:
                raise TooManyConnections(f"PostgreSQL at {self.host} has too many connections.")
            return await self._connect()
        except TooManyConnections:
            # This keeps the pool's empty place taken, so other callers queue for the connections that it has.
            await asyncio.sleep(LIMIT_PAUSE)
            raise

    def free_idle_connection(self, besides: Pool | None = None) -> None:
        """Close one idle connection of a pool, if there is one. Any thread may call this."""
        for pool, loop in list(self._pools.items()):
            if pool is not besides and pool.get_idle_size():
                asyncio.run_coroutine_threadsafe(_close_idle(pool), loop)
                return

    async def _connect(self) -> Connection:
        # A transaction pooler can't keep named statements.
        options = {"statement_cache_size": 0} if self.is_pooled else {"max_cached_statement_lifetime": 0}
        # An app that was opened on a standby may go on reading there. One that has known a primary may not,
        # since the standby may lack what it wrote. A pooler doesn't say at the login what it leads to, so
        # there a standby shows only when a write fails.
        needs_primary = not self._has_one_host or (self._was_primary and not self.is_pooled)
        try:
            async with asyncio.timeout(self._connect_timeout):
                connection = await self._hosts.connect(
                    **options,
                    target_session_attrs=self._session_attributes
                    or ("read-write" if needs_primary else "any"),
                    timeout=self._connect_timeout,
                )
            self._keepalive.apply(connection)
            return connection
        except asyncpg.TargetServerAttributeNotMatched as error:
            raise self.unavailable("Can't use", error if self._session_attributes else NOT_PRIMARY) from error
        except DRIVER_ERRORS as error:
            # A certificate's error is a ValueError too, and is worth showing.
            if isinstance(error, OSError) or not isinstance(error, ValueError):
                raise self.unavailable("Can't connect to", error, self._advice) from error
            kind = type(error).__name__
        except (ValueError, OverflowError) as error:
            kind = type(error).__name__
        # The driver's own text may quote a part of the password.
        raise DatabaseUnavailable(f"The DSN has a wrong option ({kind}). {DSN_FORM}")

    async def probe(self) -> None:
        """Learn whether a pooler is in the way, and whether statements need a BEGIN of their own."""
        self.is_pooled = True
        connection = await self.connect()
        try:
            [server] = await connection.fetch(PROBE)
            self.is_pooled = server["pid"] != connection.get_server_pid()
            self.needs_begin = server["isolation"] != "read committed"
            self._was_primary = not server["is_read_only"]
        except DRIVER_ERRORS as error:
            raise self.unavailable("Can't query", error) from error
        finally:
            await close(connection)

    def has_left_primary(self, connection: Any) -> bool:
        """Whether this address led to a primary at first, and the connection leads to a standby."""
        return self._was_primary and getattr(connection.get_settings(), "in_hot_standby", "off") == "on"

    def unavailable(self, what: str, cause: BaseException | str, advice: str = "") -> DatabaseUnavailable:
        text = " ".join(str(cause).split()) or "it did not answer in time"
        message = f"{what} PostgreSQL at {self.host}: {text}"
        if isinstance(cause, asyncpg.TooManyConnectionsError):
            self._has_met_limit = True
            return TooManyConnections(message)
        return DatabaseUnavailable(f"{message.rstrip('.')}. {advice}" if advice else message)


async def _close_idle(pool: Pool) -> None:
    if pool.get_idle_size() and not pool.is_closing():
        (await pool.acquire()).terminate()


async def close(connection: Connection) -> None:
    try:
        await connection.close(timeout=CLOSE_TIMEOUT)
    except DRIVER_ERRORS:
        connection.terminate()

"""Where the database is, and how to connect to it."""

import asyncio
import os
import re
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias
from urllib.parse import parse_qs, urlencode, urlsplit

import asyncpg

from queuety_async.errors import DatabaseUnavailable, InvalidDefinition

if TYPE_CHECKING:
    Connection: TypeAlias = asyncpg.Connection[Any]
    Pool: TypeAlias = asyncpg.Pool[Any]
else:
    Connection, Pool = asyncpg.Connection, asyncpg.Pool

DRIVER_ERRORS = (OSError, asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError)
CONNECT_TIMEOUT = 10
LONGEST_SILENCE = 30
CLOSE_TIMEOUT = 0.25
"""Short, since a worker that must exit on time closes several connections to a peer that may be silent."""
ENGINE_ONLY = {
    "prepared_statement_cache_size",
    "statement_cache_size",
    "command_timeout",
    "timeout",
    "async_fallback",
}
NO_DSN = (
    "No database is configured. Pass a DSN or set QUEUETY_DSN; "
    "for development, `queuety db start` starts a local one and prints its DSN."
)


def checked_schema(schema: str) -> str:
    if not isinstance(schema, str) or not re.fullmatch(r"[A-Za-z0-9_-]{1,48}", schema):
        raise InvalidDefinition(f"schema must be 1 to 48 letters, digits, '_' or '-', not {schema!r}.")
    return schema


@dataclass
class Address:
    schema: str
    host: str
    opener: Callable[..., Awaitable[Connection]] = field(repr=False)
    is_pooled: bool = False
    needs_begin: bool = False
    restore_functions: Callable[[], Awaitable[bool]] | None = field(default=None, repr=False)
    """Installs our SQL functions again if they have gone, and says whether they had."""

    @classmethod
    def of(cls, dsn: str | None, schema: str, pool: Pool | None = None) -> "Address":
        if pool is not None and not dsn:
            # A worker needs connections that handlers can't use up, one of them on another thread,
            # and a pool has no public way to say how it connects.
            private: Any = pool
            options = {key: value for key, value in private._connect_kwargs.items() if key != "loop"}
            return cls(
                schema, "the pool's host", partial(private._connect, *private._connect_args, **options)
            )
        dsn = (dsn or os.environ.get("QUEUETY_DSN", "")).strip()
        if not dsn:
            raise DatabaseUnavailable(NO_DSN)
        host = _host(plain := re.sub(r"^postgres(ql)?\+\w+://", "postgresql://", dsn))
        dsn = dsn if plain == dsn else _without_engine_options(plain)
        settings = {"application_name": "queuety"} if "application_name" not in dsn else {}
        return cls(schema, host, partial(asyncpg.connect, dsn, server_settings=settings))

    async def connect(self, *_: object, **__: object) -> Connection:
        # A transaction pooler can't keep named statements.
        options = {"statement_cache_size": 0} if self.is_pooled else {"max_cached_statement_lifetime": 0}
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT):
                connection = await self.opener(**options)
            _keep_alive(connection)
            return connection
        except OSError as error:  # first, since a certificate's error is a ValueError too
            raise self.unavailable("Can't connect to", error) from error
        except (ValueError, OverflowError) as error:
            # The driver's own text may quote a part of the password.
            raise DatabaseUnavailable(
                f"The DSN has a wrong option ({type(error).__name__}). {DSN_FORM}"
            ) from None
        except DRIVER_ERRORS as error:
            raise self.unavailable("Can't connect to", error) from error

    async def probe(self) -> None:
        """Learn whether a pooler is in the way, and whether statements need a BEGIN of their own."""
        self.is_pooled = True
        connection = await self.connect()
        try:
            row = await connection.fetchrow(
                "SELECT pg_backend_pid(), current_setting('transaction_isolation')"
            )
            assert row is not None
            self.is_pooled = row[0] != connection.get_server_pid()
            self.needs_begin = row[1] != "read committed"
        except DRIVER_ERRORS as error:
            raise self.unavailable("Can't query", error) from error
        finally:
            await close(connection)

    def unavailable(self, what: str, error: BaseException) -> DatabaseUnavailable:
        cause = " ".join(str(error).split()) or "it did not answer in time"
        return DatabaseUnavailable(f"{what} PostgreSQL at {self.host}: {cause}")


DSN_FORM = (
    "Write it as postgresql://user:password@host:5432/database, with special characters percent-encoded."
)


async def close(connection: Connection) -> None:
    try:
        await connection.close(timeout=CLOSE_TIMEOUT)
    except DRIVER_ERRORS:
        connection.terminate()


def _keep_alive(connection: Any) -> None:
    """Have the kernel end a connection whose peer is gone. One that only waits for a lock still answers it.

    Unlike libpq, asyncpg sets no keepalive, and has no public way to its socket.
    """
    peer = connection._transport.get_extra_info("socket")
    if peer is None or peer.family not in (socket.AF_INET, socket.AF_INET6):
        return
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    pause = max(1, LONGEST_SILENCE // 3)
    for name, value in (
        ("TCP_KEEPIDLE", pause),
        ("TCP_KEEPALIVE", pause),  # the same, on macOS
        ("TCP_KEEPINTVL", pause),
        ("TCP_KEEPCNT", 2),
        ("TCP_USER_TIMEOUT", LONGEST_SILENCE * 1000),  # no probe is sent while data is unacknowledged
    ):
        if hasattr(socket, name):
            with suppress(OSError):  # some sandboxes name an option that they don't have
                peer.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _without_engine_options(dsn: str) -> str:
    """The options in a SQLAlchemy URL are the driver's arguments, and it repeats `host` for several."""
    base, _, query = dsn.partition("?")
    options = {
        "sslmode" if name == "ssl" else name: ",".join(values)
        for name, values in parse_qs(query).items()
        if name not in ENGINE_ONLY
    }
    return f"{base}?{urlencode(options)}" if options else base


def _host(dsn: str) -> str:
    try:
        url = urlsplit(dsn)
    except ValueError:
        url = None
    # An unescaped '/', '?' or '#' in a password would put a part of it where the host belongs.
    if (
        url is None
        or url.scheme not in ("postgres", "postgresql")
        or url.netloc.count("@") > 1
        or (url.netloc and "@" in dsn and "@" not in url.netloc)
    ):
        raise DatabaseUnavailable(f"The DSN is not a PostgreSQL URL. {DSN_FORM}")
    return url.netloc.rpartition("@")[2] or parse_qs(url.query).get("host", ["the default host"])[0]

"""Run an app in a schema of its own, with a clock that can be moved."""

import asyncio
import atexit
import dataclasses
import functools
import secrets
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from datetime import datetime, timedelta

import anyio

from queuety_async.app import Queuety
from queuety_async.errors import InvalidTransition
from queuety_async.localdb import throwaway
from queuety_async.store.address import Address
from queuety_async.store.connections import DedicatedConnection
from queuety_async.values.units import Duration, seconds
from queuety_async.worker.claiming.sharing import digest

CLOCK = """
CREATE OR REPLACE FUNCTION queuety.now() RETURNS timestamptz
LANGUAGE sql VOLATILE AS $$ SELECT clock_timestamp() + {offset:f} * interval '1 second' $$
"""
# A worker that is still connected has not missed a renewal; only the test's time has jumped.
KEEP_LEASES = """
UPDATE queuety.workers SET lease_until = lease_until + $1
WHERE status <> 'stopped' AND backend_pid IN (SELECT pid FROM pg_stat_activity)
"""
FIND_RATED_SCOPES = "SELECT DISTINCT scope FROM queuety.rate_spans"
ANNOUNCE_FREED = "SELECT queuety.notify_workers('f', digest) FROM unnest($1::text[]) AS digest"


class Environment:
    """Where an isolated app lives. Give `dsn` and `schema` to any other process that is to join it."""

    def __init__(self, app: Queuety, dsn: str, schema: str) -> None:
        self.app = app
        self.dsn = dsn
        self.schema = schema
        self._offset = 0.0
        self._moving = asyncio.Lock()

    async def now(self) -> datetime:
        """The database's time, as moved."""
        now: datetime = (await self.app.db.fetch("SELECT queuety.now()"))[0][0]
        return now

    async def advance(self, duration: Duration) -> None:
        """Move the clock of delays, backoffs, timeouts, rates, schedules and dead workers' leases."""
        step = seconds(duration, "the time to advance", allow_zero=True)
        async with self._moving, self.app.db.session.borrow() as connection, connection.transaction():
            self._offset += step
            await connection.fetch(KEEP_LEASES, timedelta(seconds=step))
            await connection.run_script(CLOCK.format(offset=self._offset))
            await connection.fetch("SELECT queuety.notify_due(0)")
            # Workers time their wait for a rate by their own clocks, so they must be told that it has room.
            scopes = await connection.fetch(FIND_RATED_SCOPES)
            await connection.fetch(ANNOUNCE_FREED, [digest(scope) for (scope,) in scopes])


@functools.cache
def throwaway_dsn() -> str:
    """One server for the whole process, removed as it exits."""
    stack = ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(throwaway(settings={"fsync": "off"})).dsn


@asynccontextmanager
async def isolated(app: Queuety, dsn: str | None = None) -> AsyncIterator[Environment]:
    """Open `app` on a fresh schema, which is dropped afterwards.

    It is in a throwaway PostgreSQL unless `dsn` is given. The app's own DSN is never used.
    """
    if app.db.is_open:
        raise InvalidTransition("The app is open already. Enter testing.isolated(app) first.")
    dsn = dsn or await anyio.to_thread.run_sync(throwaway_dsn)
    schema = f"queuety_test_{secrets.token_hex(6)}"
    try:
        async with open_on(app, dsn, schema) as environment:
            yield environment
    finally:
        with anyio.CancelScope(shield=True):
            await drop_schema(dsn, schema)


@asynccontextmanager
async def open_on(app: Queuety, dsn: str, schema: str) -> AsyncIterator[Environment]:
    """Open `app` for a test, on this schema in place of its own."""
    own = app.db.settings
    app.db.settings = dataclasses.replace(
        own, dsn=dsn, schema=schema, pool=None, listen_dsn=None, migrate=True
    )
    app.registry.replays_as_it_goes = True
    try:
        async with app:
            yield Environment(app, dsn, schema)
    finally:
        app.db.settings, app.registry.replays_as_it_goes = own, False


async def drop_schema(dsn: str, schema: str) -> None:
    address = Address.of(dsn, schema)
    await address.probe()
    connection = DedicatedConnection(address)
    try:
        await connection.fetch(f'DROP SCHEMA IF EXISTS "{schema}" CASCADE')
    finally:
        await connection.close()

"""Renew a worker's lease from a thread of its own, so that a handler that blocks the loop loses nothing."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import anyio
import asyncpg

from queuety_async.durable.replay.loop import running_function
from queuety_async.errors import DatabaseUnavailable
from queuety_async.store.connections import DedicatedConnection
from queuety_async.store.database import Session
from queuety_async.values import codec
from queuety_async.values.text import described
from queuety_async.worker.health import Health

# The worker's problems are stored here, because an exchange may be the very thing that fails.
RENEW = """
UPDATE queuety.workers
SET lease_until = queuety.now() + lease, problems = $2::text::jsonb, limitations = $3::text::jsonb
WHERE id = $1 RETURNING id
"""
END_STALLED = "SELECT queuety.end_stalled_exchanges($1)"
FIND_MISSING_RIGHTS = "SELECT activity, cause FROM queuety.find_missing_rights()"
RENEWING = "Renewing the lease"
RUNNING_THE_LOOP = "Running the event loop"
BLOCK_WORTH_A_WARNING = 5.0
FAILURES = (DatabaseUnavailable, TimeoutError, asyncpg.PostgresError)


class Lease:
    def __init__(
        self, session: Session, seconds: float, health: Health, last_deadline: Callable[[], float]
    ) -> None:
        self.seconds = seconds
        self.worker_id: int | None = None
        self.loop_seen_at = time.monotonic()
        """The watchdog sets this each time that it runs, which it can't while the event loop is blocked."""
        self._good_until = 0.0
        # A pooler may have no server free, so the direct address comes first.
        self._addresses = [session.direct_address]
        if session.address is not session.direct_address:
            self._addresses.append(session.address)
        self._knows_rights = False
        self._health = health
        self._last_deadline = last_deadline
        self._worker_loop = asyncio.get_running_loop()
        self._is_over = False
        self._interrupt: Callable[[], object] | None = None

    def holds(self, now: float) -> bool:
        return now < self._good_until

    def granted(self, worker_id: int, asked_at: float) -> None:
        # A tenth is kept back, so that handlers have stopped before another worker can take their jobs.
        self.worker_id, self._good_until = worker_id, asked_at + self.seconds * 0.9

    async def run(self) -> None:
        """Renew it until `stop()`. An error that ends the thread is raised here, and so ends the worker."""
        try:
            # With a limiter of its own, it never waits for a thread that handlers have taken.
            await anyio.to_thread.run_sync(anyio.run, self._keep, limiter=anyio.CapacityLimiter(1))
        finally:
            self.stop()

    def stop(self) -> None:
        self._is_over = True
        interrupt, self._interrupt = self._interrupt, None
        if interrupt is not None:
            interrupt()

    async def _keep(self) -> None:
        loop = asyncio.get_running_loop()
        connections = deque(DedicatedConnection(address, self.seconds / 4) for address in self._addresses)
        with anyio.CancelScope() as scope:
            self._interrupt = lambda: loop.is_closed() or loop.call_soon_threadsafe(scope.cancel)
            try:
                await self._renew_until_over(connections)
            finally:
                self._interrupt = None
                for connection in connections:
                    connection.cut()

    async def _renew_until_over(self, connections: deque[DedicatedConnection]) -> None:
        renew_at, stored = time.monotonic() + self.seconds / 4, ("{}", "{}")
        # Connect at once, before the handlers' transactions can take all of the role's connections.
        with suppress(*FAILURES), anyio.move_on_after(self.seconds / 4):
            await self._learn_rights(connections[0])
        while not self._is_over:
            await anyio.sleep(min(0.5, self.seconds / 10))
            now = time.monotonic()
            blocked_for = now - self.loop_seen_at
            self._watch_loop(blocked_for)
            # A loop that is blocked past all its jobs' timeouts will not come back to stop them.
            if blocked_for > self.seconds / 2 + 1 and now > self._last_deadline():
                continue
            health = (codec.dump(self._health.problems), codec.dump(self._health.limitations.copy()))
            if now < renew_at and health == stored:
                continue
            if await self._renew(connections[0], *health):
                renew_at, stored = now + self.seconds / 4, health
            else:
                # listen_dsn may be down, while the main address works.
                connections.rotate()

    async def _learn_rights(self, connection: DedicatedConnection) -> None:
        if not self._knows_rights:
            for missing in await connection.fetch(FIND_MISSING_RIGHTS):
                self._health.cannot(missing["activity"], missing["cause"])
            self._knows_rights = True

    async def _renew(self, connection: DedicatedConnection, problems: str, limitations: str) -> bool:
        worker_id, asked_at = self.worker_id, time.monotonic()
        try:
            with anyio.fail_after(self.seconds / 4):
                await self._learn_rights(connection)
                # First, since this worker's row may be locked by an exchange that waits for a stalled one.
                await connection.fetch(END_STALLED, self.seconds / 4)
                is_registered = await connection.fetch(RENEW, worker_id, problems, limitations)
        except FAILURES as error:
            self._health.failed(RENEWING, described(error))
            return False
        self._health.worked(RENEWING)
        if worker_id is None or worker_id != self.worker_id:
            return False  # The worker has registered afresh meanwhile, and this renewal was for its old row.
        if is_registered:
            self.granted(worker_id, asked_at)
        else:
            self._good_until = 0.0
        return True

    def _watch_loop(self, blocked_for: float) -> None:
        if blocked_for <= min(self.seconds, BLOCK_WORTH_A_WARNING):
            self._health.worked(RUNNING_THE_LOOP)
        elif (function := running_function()) is not None:
            self._health.failed(
                RUNNING_THE_LOOP,
                f"The body of {function!r} has blocked the event loop. Do long or blocking work in a job.",
            )
        elif (task := asyncio.current_task(self._worker_loop)) is not None:
            self._health.failed(
                RUNNING_THE_LOOP,
                f"{task.get_name()!r} has blocked the event loop. Use a plain def for blocking code.",
            )

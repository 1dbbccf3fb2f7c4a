"""Renew a worker's lease from a thread of its own, so that a handler that blocks the loop loses nothing."""

import asyncio
import time
from collections.abc import Callable

import anyio
import asyncpg

from queuety_async.errors import DatabaseUnavailable
from queuety_async.store.address import Address
from queuety_async.store.connections import DedicatedConnection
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
RENEWING = "Renewing the lease"
RUNNING_THE_LOOP = "Running the event loop"
BLOCK_WORTH_A_WARNING = 5.0


class Lease:
    def __init__(
        self, address: Address, seconds: float, health: Health, last_deadline: Callable[[], float]
    ) -> None:
        self.seconds = seconds
        self.worker_id: int | None = None
        self.loop_seen_at = time.monotonic()
        """The watchdog sets this each time that it runs, which it can't while the event loop is blocked."""
        self._good_until = 0.0
        self._address = address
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
        connection = DedicatedConnection(self._address, timeout=self.seconds / 4)
        with anyio.CancelScope() as scope:
            self._interrupt = lambda: loop.is_closed() or loop.call_soon_threadsafe(scope.cancel)
            try:
                await self._renew_until_over(connection)
            finally:
                self._interrupt = None
                connection.cut()

    async def _renew_until_over(self, connection: DedicatedConnection) -> None:
        renew_at, stored = time.monotonic() + self.seconds / 4, ("{}", "{}")
        while not self._is_over:
            await anyio.sleep(min(0.5, self.seconds / 10))
            now = time.monotonic()
            blocked_for = now - self.loop_seen_at
            self._watch_loop(blocked_for)
            # A loop that is blocked past all its jobs' timeouts will not come back to stop them.
            if blocked_for > self.seconds / 2 + 1 and now > self._last_deadline():
                continue
            health = (codec.dump(self._health.problems), codec.dump(self._health.limitations.copy()))
            if (now >= renew_at or health != stored) and await self._renew(connection, *health):
                renew_at, stored = now + self.seconds / 4, health

    async def _renew(self, connection: DedicatedConnection, problems: str, limitations: str) -> bool:
        worker_id, asked_at = self.worker_id, time.monotonic()
        try:
            with anyio.fail_after(self.seconds / 4):
                # First, since this worker's row may be locked by an exchange that waits for a stalled one.
                await connection.fetch(END_STALLED, self.seconds / 4)
                is_registered = await connection.fetch(RENEW, worker_id, problems, limitations)
        except (DatabaseUnavailable, TimeoutError, asyncpg.PostgresError) as error:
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
        elif (task := asyncio.current_task(self._worker_loop)) is not None:
            self._health.failed(
                RUNNING_THE_LOOP,
                f"{task.get_name()!r} has blocked the event loop. Use a plain def for blocking code.",
            )

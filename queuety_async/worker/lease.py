"""Renew a worker's lease from a thread of its own, so that a handler that blocks the loop loses nothing."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import asyncpg

from queuety_async.errors import DatabaseUnavailable
from queuety_async.store.address import Address
from queuety_async.store.connections import DedicatedConnection

log = logging.getLogger("queuety")

RENEW = "UPDATE queuety.workers SET lease_until = queuety.now() + lease WHERE id = $1 RETURNING id"
END_STALLED = "SELECT queuety.end_stalled_exchanges($1)"
BLOCK_WORTH_A_WARNING = 5.0


class Lease:
    def __init__(self, address: Address, seconds: float, last_deadline: Callable[[], float]) -> None:
        self.seconds = seconds
        self.worker_id = 0
        self.loop_seen_at = time.monotonic()
        """The worker's loop sets this as it turns."""
        self._good_until = 0.0
        self._address = address
        self._last_deadline = last_deadline
        self._worker_loop = asyncio.get_running_loop()
        self._is_over = False
        self._interrupt: Callable[[], object] = lambda: None
        self._thread = threading.Thread(target=self._keep, name="queuety-lease", daemon=True)

    def holds(self, now: float) -> bool:
        return now < self._good_until

    def granted(self, worker_id: int, asked_at: float) -> None:
        # A tenth is kept back, so that handlers have stopped before another worker can take their jobs.
        self.worker_id, self._good_until = worker_id, asked_at + self.seconds * 0.9

    def start(self) -> None:
        self._thread.start()

    async def stop(self) -> None:
        self._is_over = True
        while self._thread.is_alive():
            with suppress(RuntimeError):  # its loop has just closed
                self._interrupt()
            await asyncio.sleep(0.001)

    def _keep(self) -> None:
        with suppress(asyncio.CancelledError):
            asyncio.run(self._renew_until_over())

    async def _renew_until_over(self) -> None:
        task, loop = asyncio.current_task(), asyncio.get_running_loop()
        assert task is not None
        self._interrupt = lambda: loop.call_soon_threadsafe(task.cancel)
        line = DedicatedConnection(self._address, timeout=self.seconds / 4)
        renew_at, warned_at = time.monotonic() + self.seconds / 4, 0.0
        try:
            while not self._is_over:
                await asyncio.sleep(min(0.5, self.seconds / 10))
                now, seen_at = time.monotonic(), self.loop_seen_at
                if now - seen_at > min(self.seconds, BLOCK_WORTH_A_WARNING) and warned_at != seen_at:
                    warned_at = seen_at
                    self._warn(now - seen_at)
                # A loop that is blocked past all its jobs' timeouts will not come back to stop them.
                is_hung = now - seen_at > self.seconds / 2 + 1 and now > self._last_deadline()
                if now >= renew_at and not is_hung and await self._renew(line):
                    renew_at = now + self.seconds / 4
        finally:
            line.cut()
            await asyncio.sleep(0)

    async def _renew(self, line: DedicatedConnection) -> bool:
        worker_id, asked_at = self.worker_id, time.monotonic()
        try:
            async with asyncio.timeout(self.seconds / 4):
                # First, since this worker's row may be locked by an exchange that waits for a stalled one.
                await line.fetch(END_STALLED, self.seconds / 4)
                rows = await line.fetch(RENEW, worker_id)
        except (DatabaseUnavailable, TimeoutError, asyncpg.PostgresError):
            return False
        if worker_id == self.worker_id:
            self.granted(worker_id, asked_at if rows else -self.seconds)
        return True

    def _warn(self, blocked: float) -> None:
        task = asyncio.current_task(self._worker_loop)
        if task is not None:
            log.warning(
                "%r has blocked the event loop for %.1f seconds. Use a plain def for blocking code.",
                task.get_name(),
                blocked,
            )

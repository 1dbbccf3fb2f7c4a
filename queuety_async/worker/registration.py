"""A worker's row in the table `workers`: make it, return to it after a lost connection, and give it up."""

import itertools
import logging
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

import anyio
import asyncpg

from queuety_async.errors import DatabaseUnavailable
from queuety_async.store.connections import DedicatedConnection
from queuety_async.worker.lease import Lease
from queuety_async.worker.running.attempt import HeldJobs
from queuety_async.worker.settings import WorkerSettings

log = logging.getLogger("queuety")

REGISTER = """
INSERT INTO queuety.workers (
    host, pid, queues, handlers, concurrency, lease, lease_until, backend_pid, oldest_claim, holds_permits)
VALUES ($1, $2, $3, $4, $5, $6, queuety.now() + $6, pg_backend_pid(), queuety.next_id('queuety.claims'), $7)
RETURNING id, connection
"""
RESUME = "SELECT queuety.resume_worker($1, $2, $3)"
# Handlers that would not stop keep their units until the lease ends, or until the process does.
LEAVE = """
UPDATE queuety.workers SET status = 'stopped',
    lease_until = least(lease_until, CASE WHEN $2 THEN queuety.now() + interval '1 second' END)
WHERE id = $1
"""
REMOVE = "SELECT queuety.reap_worker($1)"


class Registration:
    def __init__(
        self,
        connection: DedicatedConnection,
        lease: Lease,
        settings: WorkerSettings,
        held_jobs: Callable[[], HeldJobs],
        on_jobs_lost: Callable[[], None],
        *,
        holds_permits: bool = False,
    ) -> None:
        self.connection_number: int | None = None
        """An exchange that gives an earlier connection's number is refused. `None` while it is cut off."""
        self.reconnected_at: float | None = None
        self._later_numbers = itertools.count(1)
        self._connection = connection
        self._lease = lease
        self._settings = settings
        self._held_jobs = held_jobs
        self._on_jobs_lost = on_jobs_lost
        self._holds_permits = holds_permits

    @property
    def worker_id(self) -> int | None:
        return self._lease.worker_id

    async def connect(self, handler_names: list[str]) -> None:
        """Go on as the same worker if its row is still there, or else register as a new one."""
        if self.worker_id is not None:
            number = next(self._later_numbers)
            [(has_row,)] = await self._connection.fetch(RESUME, self.worker_id, number, self._held_jobs())
            self.reconnected_at = time.monotonic()
            if has_row:
                self.connection_number = number
                return
            log.warning(
                "Worker %d lost its lease, so its jobs were taken back. It starts afresh.", self.worker_id
            )
            self._on_jobs_lost()
        asked_at, settings = time.monotonic(), self._settings
        [(worker_id, self.connection_number)] = await self._connection.fetch(
            REGISTER,
            socket.gethostname(),
            os.getpid(),
            settings.queues,
            handler_names,
            settings.concurrency,
            timedelta(seconds=settings.lease),
            self._holds_permits,
        )
        self._lease.granted(worker_id, asked_at)

    async def leave(self, *, has_running_jobs: bool, process_exits: bool, timeout: float) -> None:
        """If the database can't be told, another worker removes the row when the lease ends."""
        with suppress(DatabaseUnavailable, asyncpg.PostgresError), anyio.move_on_after(timeout, shield=True):
            await self._connection.fetch(LEAVE, self.worker_id, process_exits)
            if not has_running_jobs:
                await self._connection.fetch(REMOVE, self.worker_id)

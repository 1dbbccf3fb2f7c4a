"""Keep a worker's time limits and watch its memory, whatever its exchange is waiting for."""

import logging
import time
from collections.abc import Callable

import anyio

from queuety_async.memory.headroom import IDLE_EVERY, SAMPLE_EVERY, Headroom
from queuety_async.worker.durable.bodies import Bodies
from queuety_async.worker.health import Health
from queuety_async.worker.lease import Lease
from queuety_async.worker.running.runner import Runner

log = logging.getLogger("queuety")


class Watchdog:
    def __init__(
        self,
        runner: Runner,
        lease: Lease,
        headroom: Headroom,
        health: Health,
        bodies: Bodies,
        on_more_room: Callable[[], None],
        on_lease_change: Callable[[bool], None],
    ) -> None:
        self._runner = runner
        self._lease = lease
        self._headroom = headroom
        self._health = health
        self._bodies = bodies
        self._on_more_room = on_more_room
        self._on_lease_change = on_lease_change
        self._held_lease = True

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._bodies.run)
            await self._watch()

    async def _watch(self) -> None:
        while True:
            await anyio.sleep(SAMPLE_EVERY if self._runner.running else IDLE_EVERY)
            self._lease.loop_seen_at = now = time.monotonic()
            self._runner.enforce_timeouts(now)
            self._read_memory(now)
            self._check_lease(now)
            self._health.forget_solved(now)

    def _read_memory(self, now: float) -> None:
        if not self._runner.running:
            self._headroom.refresh(now)
        elif self._headroom.sample(now):
            self._on_more_room()

    def _check_lease(self, now: float) -> None:
        if self._held_lease == self._lease.holds(now):
            return
        self._held_lease = not self._held_lease
        if not self._held_lease:
            log.warning("The lease could not be renewed in time, so the running jobs are stopped.")
            self._runner.stop("release")
        self._on_lease_change(self._held_lease)

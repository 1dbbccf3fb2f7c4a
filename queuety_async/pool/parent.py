"""A pool's parent: it keeps the children, and runs no job itself."""

import asyncio
import logging
import math
import time
from contextlib import suppress

import asyncpg

from queuety_async.app import Queuety
from queuety_async.errors import DatabaseUnavailable
from queuety_async.memory.readings import SystemMemory
from queuety_async.pool.channel import Order
from queuety_async.pool.child import Child
from queuety_async.pool.process import orders_from_signals, time_to_exit
from queuety_async.pool.sizing import PoolSettings, Sizing, restart_delay
from queuety_async.store.address import Address
from queuety_async.store.connections import DedicatedConnection
from queuety_async.values.text import described
from queuety_async.worker.settings import WorkerOptions, WorkerSettings

log = logging.getLogger("queuety")

TICK = 0.05
LOOK_EVERY = 0.25
DATABASE_TIMEOUT = 2.0
STEADY_AFTER = 10.0
"""A child that has lived this long was not crashing as it started."""
REAP = "SELECT queuety.reap_worker($1)"
COUNT_RUNNING = "SELECT worker_id, count(*) FROM queuety.active_jobs WHERE worker_id = ANY ($1) GROUP BY 1"
FIND_WAITING = "SELECT is_found, next_cursors::text FROM queuety.find_waiting_work($1, $2, $3::text::jsonb)"
DATABASE_ERRORS = (DatabaseUnavailable, TimeoutError, asyncpg.PostgresError)


def run_pool(app: Queuety, child_command: list[str], options: WorkerOptions, pool: PoolSettings) -> int:
    """Keep a pool until a signal, and return the exit status. Call it from the main thread.

    `child_command` must end in `run_worker_process(app, options, in_pool=True)`. SIGTERM or SIGINT
    drains every child, and a second one skips the drain.
    """
    parent = Parent(app, child_command, WorkerSettings.checked(options), pool)
    with orders_from_signals(parent.stop):
        asyncio.run(parent.run())
    return 0


class Parent:
    def __init__(
        self, app: Queuety, command: list[str], settings: WorkerSettings, pool: PoolSettings
    ) -> None:
        database = app.db.settings
        self._address = Address.of(database.dsn, database.schema, database.pool)
        self._dedicated = DedicatedConnection(self._address)
        self._handlers = list(app.registry.handlers)
        self._command = command
        self._settings = settings
        self._pool = pool
        self._sizing = Sizing(pool, settings.concurrency)
        self._children: list[Child] = []
        self._running: dict[int | None, int] = {}
        self._cursors = "{}"
        self._crashes = 0
        self._start_at = 0.0
        self._kill_at = math.inf

    def stop(self, order: Order) -> None:
        self._kill_at = min(
            self._kill_at, time.monotonic() + time_to_exit(order, self._settings.drain_timeout) + 1
        )
        for child in self._children:
            child.order(order)

    async def run(self) -> None:
        await self._address.probe()
        try:
            async with asyncio.TaskGroup() as tasks:
                adapting = tasks.create_task(self._adapt())
                while self._kill_at == math.inf or self._children:
                    for child in self._exited():
                        tasks.create_task(self._take_jobs_back(child))
                    self._resize()
                    await asyncio.sleep(TICK)
                adapting.cancel()
        finally:
            for child in self._children:
                child.close()
            await self._dedicated.close()

    def _exited(self) -> list[Child]:
        now = time.monotonic()
        exited = [each for each in self._children if each.process.poll() is not None or now >= self._kill_at]
        for child in exited:
            child.close()
            self._children.remove(child)
            if now - child.started_at >= STEADY_AFTER:
                self._crashes = 0
            if status := child.process.returncode:
                ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
                self._crashed(f"The worker process {child.process.pid} {ending}.")
            elif child.worker_id() is None and not child.is_leaving:
                self._crashed(f"The worker process {child.process.pid} exited before it had started.")
            else:
                self._crashes = 0
        return exited

    def _crashed(self, what: str) -> None:
        self._crashes += 1
        delay = restart_delay(self._crashes)
        self._start_at = time.monotonic() + delay
        is_delayed = delay and self._kill_at == math.inf
        log.warning("%s%s", what, f" The next one starts in {delay:g} seconds." if is_delayed else "")

    async def _take_jobs_back(self, child: Child) -> None:
        if (worker_id := child.worker_id()) is not None:
            with suppress(*DATABASE_ERRORS):  # then they come back as its lease ends
                async with asyncio.timeout(DATABASE_TIMEOUT):
                    await self._dedicated.fetch(REAP, worker_id)

    def _staying(self) -> list[Child]:
        return [child for child in self._children if not child.is_leaving]

    def _resize(self) -> None:
        staying = self._staying()
        if self._kill_at < math.inf:
            for child in staying:  # it was being started as the signal came
                child.order(Order.DRAIN)
        elif len(staying) > self._sizing.size:
            idlest = min(reversed(staying), key=lambda child: self._running.get(child.worker_id(), 0))
            log.info("The pool has capacity to spare, so the worker process %d drains.", idlest.process.pid)
            idlest.order(Order.RETIRE)
        elif (
            len(staying) < self._sizing.size
            and len(self._children) < self._pool.max_workers
            and time.monotonic() >= self._start_at
        ):
            try:
                self._children.append(Child(self._command))
            except OSError as error:
                self._crashed(f"A worker process could not be started: {described(error)}.")

    async def _adapt(self) -> None:
        system = SystemMemory() if self._settings.system_memory_awareness else None
        is_failing = False
        while self._pool.min_workers < self._pool.max_workers:
            await asyncio.sleep(LOOK_EVERY)
            try:
                async with asyncio.timeout(DATABASE_TIMEOUT):
                    await self._look(system)
                is_failing = False
            except DATABASE_ERRORS as error:
                if not is_failing:
                    log.warning("The pool keeps its size until it can see its work: %s", described(error))
                is_failing = True

    async def _look(self, system: SystemMemory | None) -> None:
        ids = [child.worker_id() for child in self._staying()]
        if not any(ids):  # the schema may not be there yet
            return
        self._running = dict(await self._dedicated.fetch(COUNT_RUNNING, ids))
        has_waiting_work = False
        # An idle worker would have taken any work that a further one could.
        if len(self._running) == sum(map(bool, ids)):
            [(has_waiting_work, self._cursors)] = await self._dedicated.fetch(
                FIND_WAITING, self._settings.queues, self._handlers, self._cursors
            )
        is_up = all(ids) and len(ids) == self._sizing.size
        can_grow = has_waiting_work and is_up and self._has_memory_to_grow(system)
        size = self._sizing.size
        self._sizing.look(time.monotonic(), sum(self._running.values()), has_waiting_work, can_grow)
        if self._sizing.size > size:
            log.info("Work waits for a slot, so the pool grows to %d workers.", self._sizing.size)

    def _has_memory_to_grow(self, system: SystemMemory | None) -> bool:
        if system is None or (available := system.available()) is None:
            return True
        most = self._settings.max_memory_mb
        whole_worker = most << 20 if most else max(map(Child.memory, self._children), default=0)
        return whole_worker + (self._settings.system_memory_headroom_mb << 20) <= available

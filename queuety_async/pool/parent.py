"""A pool's parent, which starts, replaces and stops the children, and runs no job itself."""

import logging
from collections.abc import AsyncIterator
from contextlib import suppress

import anyio
import asyncpg
from anyio.abc import TaskGroup

from queuety_async.app import Queuety
from queuety_async.errors import DatabaseUnavailable
from queuety_async.memory.readings import SystemMemory
from queuety_async.pool.channel import Order
from queuety_async.pool.child import Child
from queuety_async.pool.signals import STOP_SIGNALS
from queuety_async.pool.sizing import PoolSettings, Sizing, restart_delay
from queuety_async.pool.supervisor import time_to_exit
from queuety_async.store.address import Address
from queuety_async.store.connections import DedicatedConnection
from queuety_async.values.text import described
from queuety_async.worker.settings import WorkerOptions, WorkerSettings

log = logging.getLogger("queuety")

RESIZE_EVERY = 0.05
CHECK_EVERY = 0.25
DATABASE_TIMEOUT = 2.0
STEADY_AFTER = 10.0
"""A child that has lived this long was not crashing as it started."""
REAP = "SELECT queuety.reap_worker($1)"
COUNT_RUNNING = "SELECT worker_id, count(*) FROM queuety.active_jobs WHERE worker_id = ANY ($1) GROUP BY 1"
FIND_WAITING = "SELECT is_found, next_key FROM queuety.find_waiting_work($1, $2, $3)"
DATABASE_ERRORS = (DatabaseUnavailable, TimeoutError, asyncpg.PostgresError)


def run_pool(app: Queuety, child_command: list[str], options: WorkerOptions, pool: PoolSettings) -> int:
    """Keep a pool until a signal, and return the exit status. Call it from the main thread.

    `child_command` must end in `run_worker_process(app, options, in_pool=True)`. SIGTERM or SIGINT
    drains every child, and a second one skips the drain.
    """
    anyio.run(PoolParent(app, child_command, WorkerSettings.checked(options), pool).run)
    return 0


class PoolParent:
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
        self._next_lane: str | None = None
        self._crashes = 0
        self._start_at = 0.0
        self._stop_order: Order | None = None

    async def run(self) -> None:
        with anyio.open_signal_receiver(*STOP_SIGNALS) as signals:
            await self._address.probe()
            try:
                async with anyio.create_task_group() as services:
                    services.start_soon(self._follow_signals, signals, services)
                    services.start_soon(self._adapt)
                    async with anyio.create_task_group() as children:
                        while self._stop_order is None:
                            await self._resize(children)
                            await anyio.sleep(RESIZE_EVERY)
                    services.cancel_scope.cancel()
            finally:
                await self._dedicated.close()

    async def _follow_signals(self, signals: AsyncIterator[int], services: TaskGroup) -> None:
        async for _ in signals:
            self._stop_order = Order.DRAIN if self._stop_order is None else Order.STOP
            for child in self._children:
                child.order(self._stop_order)
            # A child ends itself at its deadline. One that is frozen can't, and is killed a second later.
            deadline = time_to_exit(self._stop_order, self._settings.drain_timeout)
            services.start_soon(self._kill_children_after, deadline + 1)

    async def _kill_children_after(self, seconds: float) -> None:
        await anyio.sleep(seconds)
        for child in self._children:
            child.kill()

    async def _resize(self, children: TaskGroup) -> None:
        staying = self._staying()
        if len(staying) > self._sizing.size:
            idlest = min(reversed(staying), key=lambda child: self._running.get(child.worker_id(), 0))
            log.info("The pool has capacity to spare, so the worker process %d drains.", idlest.pid)
            idlest.order(Order.RETIRE)
        elif (
            len(staying) < self._sizing.size
            and len(self._children) < self._pool.max_workers
            and anyio.current_time() >= self._start_at
        ):
            try:
                child = await Child.start(self._command)
            except OSError as error:
                self._crashed(f"A worker process could not be started: {described(error)}.")
                return
            self._children.append(child)
            children.start_soon(self._supervise, child)
            if self._stop_order is not None:  # The signal came while the child was being started.
                child.order(self._stop_order)

    def _staying(self) -> list[Child]:
        return [child for child in self._children if not child.is_leaving]

    async def _supervise(self, child: Child) -> None:
        """Wait for a child's end, and take back any jobs that it left."""
        status = await child.wait()
        self._children.remove(child)
        if anyio.current_time() - child.started_at >= STEADY_AFTER:
            self._crashes = 0
        if status:
            ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            self._crashed(f"The worker process {child.pid} {ending}.")
        elif child.worker_id() is None and not child.is_leaving:
            self._crashed(f"The worker process {child.pid} exited before it had started.")
        else:
            self._crashes = 0
        if (worker_id := child.worker_id()) is not None:
            # If this fails, the jobs still come back when the child's lease ends.
            with suppress(*DATABASE_ERRORS), anyio.fail_after(DATABASE_TIMEOUT):
                await self._dedicated.fetch(REAP, worker_id)

    def _crashed(self, what: str) -> None:
        self._crashes += 1
        delay = restart_delay(self._crashes)
        self._start_at = anyio.current_time() + delay
        is_delayed = delay and self._stop_order is None
        log.warning("%s%s", what, f" The next one starts in {delay:g} seconds." if is_delayed else "")

    async def _adapt(self) -> None:
        """Keep the size of an adaptive pool in step with its work."""
        system = SystemMemory() if self._settings.system_memory_awareness else None
        is_failing = False
        while self._pool.min_workers < self._pool.max_workers:
            await anyio.sleep(CHECK_EVERY)
            try:
                with anyio.fail_after(DATABASE_TIMEOUT):
                    await self._check_load(system)
                is_failing = False
            except DATABASE_ERRORS as error:
                if not is_failing:
                    log.warning("The pool keeps its size until it can see its work: %s", described(error))
                is_failing = True

    async def _check_load(self, system: SystemMemory | None) -> None:
        ids = [child.worker_id() for child in self._staying()]
        if not any(ids):  # Until a child has started, the schema may not exist.
            return
        self._running = dict(await self._dedicated.fetch(COUNT_RUNNING, ids))
        has_waiting_work = False
        # While any worker is idle, a further one can't help: the idle one would have taken the work.
        if len(self._running) == sum(map(bool, ids)):
            [(has_waiting_work, self._next_lane)] = await self._dedicated.fetch(
                FIND_WAITING, self._settings.queues, self._handlers, self._next_lane
            )
        have_all_started = all(ids) and len(ids) == self._sizing.size
        can_grow = has_waiting_work and have_all_started and self._has_memory_to_grow(system)
        size = self._sizing.size
        self._sizing.update(anyio.current_time(), sum(self._running.values()), has_waiting_work, can_grow)
        if self._sizing.size > size:
            log.info("Work waits for a slot, so the pool grows to %d workers.", self._sizing.size)

    def _has_memory_to_grow(self, system: SystemMemory | None) -> bool:
        if system is None or (available := system.available()) is None:
            return True
        most = self._settings.max_memory_mb
        whole_worker = most << 20 if most else max(map(Child.memory, self._children), default=0)
        return whole_worker + (self._settings.system_memory_headroom_mb << 20) <= available

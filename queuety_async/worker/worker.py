"""A worker's life: start, work, drain and leave."""

import asyncio
import contextvars
import logging
import math
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from types import TracebackType
from typing import Self

import anyio
import asyncpg

from queuety_async.context import running
from queuety_async.errors import DatabaseUnavailable, InvalidTransition
from queuety_async.jobs.handler import Registry
from queuety_async.memory.headroom import IDLE_EVERY, SAMPLE_EVERY
from queuety_async.schedules.schedule import Schedules
from queuety_async.store.address import CLOSE_TIMEOUT
from queuety_async.store.database import close_pool, open_pool
from queuety_async.store.listener import Listener
from queuety_async.values.units import Duration, seconds
from queuety_async.worker.exchange import Exchange
from queuety_async.worker.services import Services
from queuety_async.worker.settings import WorkerSettings

log = logging.getLogger("queuety")

SIDE_CONNECTIONS = 4
TIME_TO_STOP = 1.0
"""For cancelled handlers to end, and then again for their outcomes to be stored."""
# Handlers that would not stop keep their units until the lease ends, or until the process does.
LEAVE = """
UPDATE queuety.workers SET status = 'stopped',
    lease_until = least(lease_until, CASE WHEN $2 THEN queuety.now() + interval '1 second' END)
WHERE id = $1
"""


class Worker:
    """Runs an app's jobs. It opens the app if that is not open, and can be run again once it has stopped."""

    def __init__(
        self,
        app: AbstractAsyncContextManager[object],
        registry: Registry,
        schedules: Schedules,
        settings: WorkerSettings,
        retention: float | None,
    ) -> None:
        self.settings = settings
        self.owns_process = False
        """Set it if the process exits when the worker stops, which ends any handler that would not."""
        self.is_replaceable = False
        """Set it if something starts a new process after this one, so that it stops at `max_memory_mb`."""
        self._app = app
        self._registry = registry
        self._schedules = schedules
        self._retention = retention
        self._exchange: Exchange | None = None
        self._task: asyncio.Task[int] | None = None
        self._exits = AsyncExitStack()
        self._drain_until = math.inf
        self._is_stopping = False

    @property
    def id(self) -> int | None:
        """Its id in the view `worker_status`, while it runs."""
        return self._exchange.lease.worker_id if self._exchange else None

    async def __aenter__(self) -> Self:
        await self._start(until_idle=False)
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, _: BaseException | None, __: TracebackType | None
    ) -> None:
        self.stop(drain=kind is None or issubclass(kind, Exception))
        await self._wait()

    async def run(self) -> int:
        """Work until `stop()` or `max_jobs`, and return how many jobs ran. Cancelling it skips the drain."""
        await self._start(until_idle=False)
        return await self._wait()

    async def flush(self) -> int:
        """Work until nothing is runnable or running here, and return how many jobs ran."""
        await self._start(until_idle=True)
        return await self._wait()

    async def once(self, time_budget: Duration | None = None) -> int:
        """`flush`, starting only jobs that are expected to end in time. Any that don't are released."""
        budget = None if time_budget is None else seconds(time_budget, "time_budget")
        began = time.monotonic()
        exchange = await self._start(until_idle=True)
        if budget is not None:
            headroom = self.settings.time_headroom
            exchange.last_start = began + budget - (min(5.0, budget / 10) if headroom is None else headroom)
            self._drain_until = min(self._drain_until, began + budget)
        return await self._wait()

    def stop(self, *, drain: bool = True) -> None:
        """Stop claiming. Jobs that outlast `drain_timeout` are released, and spend no attempt."""
        allowed = self.settings.drain_timeout if drain else 0
        self._drain_until = min(self._drain_until, time.monotonic() + allowed)
        self.retire()

    def retire(self) -> None:
        """Stop claiming, and stop once the running jobs have ended, however long they take."""
        self._is_stopping = True
        if self._exchange is not None:
            self._exchange.is_claiming = False
            self._exchange.report_now()

    async def _start(self, *, until_idle: bool) -> Exchange:
        if self._task is not None:
            raise InvalidTransition("This worker is running already. Make another with app.worker().")
        async with AsyncExitStack() as exits:
            await exits.enter_async_context(self._app)
            session = self._registry.db.session
            pool = await open_pool(session.address, SIDE_CONNECTIONS)
            exits.push_async_callback(close_pool, pool, TIME_TO_STOP / 2)
            services = Services(self._registry, session, pool, self.settings.lease)
            exchange = Exchange(services, self._schedules, self.settings, self._retention)
            exits.push_async_callback(exchange.dedicated.close)
            listener = session.part(Listener)
            listener.subscribe("work", exchange.hear)
            exits.callback(listener.unsubscribe, "work", exchange.hear)
            await exchange.connect()
            self._exits = exits.pop_all()
        exchange.is_claiming, exchange.is_replaceable = not self._is_stopping, self.is_replaceable
        context = contextvars.copy_context()
        context.run(running.set, None)
        self._exchange = exchange
        self._task = asyncio.create_task(self._live(exchange, until_idle), context=context)
        return exchange

    async def _wait(self) -> int:
        task = self._task
        assert task is not None
        try:
            return await asyncio.shield(task)
        finally:
            with anyio.CancelScope(shield=True):
                try:
                    if not task.done():
                        self.stop(drain=False)
                        await asyncio.wait([task])
                finally:
                    self._exchange = self._task = None
                    self._is_stopping, self._drain_until = False, math.inf
                    await self._exits.aclose()

    async def _live(self, exchange: Exchange, until_idle: bool) -> int:
        exchange.lease.start()
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._watch, exchange, tasks.cancel_scope.cancel)
                await self._work(exchange, until_idle)
                tasks.cancel_scope.cancel()
        finally:
            exchange.runner.stop("release")
            with suppress(TimeoutError):  # a cancelled query waits for an answer, which may never come
                await asyncio.wait_for(exchange.maintenance.stop(), CLOSE_TIMEOUT)
            await self._leave(exchange)
            await exchange.lease.stop()
        return exchange.runner.started

    async def _work(self, exchange: Exchange, until_idle: bool) -> None:
        runner, outbox, most_jobs = exchange.runner, exchange.outbox, self.settings.max_jobs
        while True:
            if not self._is_stopping and most_jobs is not None and runner.started >= most_jobs:
                exchange.is_claiming = False
            if not runner.running and outbox.is_empty:
                if not exchange.is_claiming or (
                    until_idle and exchange.found_nothing and not exchange.maintenance.is_busy
                ):
                    break
                if until_idle and not exchange.maintenance.is_busy:
                    exchange.hurry_chores(0.001)
            await exchange.turn()
        if any(profile.total for profile in exchange.headroom.profiles.values()):
            exchange.is_claiming = False
            exchange.report_now()
            await exchange.turn()

    async def _watch(self, exchange: Exchange, give_up: Callable[[], None]) -> None:
        """Keep the time limits, whatever an exchange is waiting for."""
        runner, lease, headroom = exchange.runner, exchange.lease, exchange.headroom
        held_lease = True
        while True:
            await asyncio.sleep(SAMPLE_EVERY if runner.running or self._is_stopping else IDLE_EVERY)
            lease.loop_seen_at = now = time.monotonic()
            runner.look(now)
            if not runner.running:
                headroom.refresh(now)
            elif headroom.sample(now):
                exchange.hurry_claim()
            if held_lease != lease.holds(now):
                held_lease = not held_lease
                if not held_lease:
                    log.warning("The lease could not be renewed in time, so the running jobs are stopped.")
                    runner.stop("release")
                    exchange.dedicated.cut()
                exchange.hurry_chores()
            if now >= self._drain_until:
                exchange.is_claiming = False
                runner.stop("release")
                exchange.wake()
                has_only_stragglers = exchange.outbox.is_empty and runner.running
                if now >= self._drain_until + TIME_TO_STOP * (1 if has_only_stragglers else 2):
                    give_up()

    async def _leave(self, exchange: Exchange) -> None:
        worker_id = exchange.lease.worker_id
        with suppress(DatabaseUnavailable, TimeoutError, asyncpg.PostgresError):
            async with asyncio.timeout(TIME_TO_STOP):
                await exchange.dedicated.fetch(LEAVE, worker_id, self.owns_process)
                if not exchange.runner.running:
                    await exchange.dedicated.fetch("SELECT queuety.reap_worker($1)", worker_id)

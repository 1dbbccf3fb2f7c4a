"""A worker's life: start, work, drain and leave."""

import asyncio
import contextvars
import math
import time
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from types import TracebackType
from typing import Self

import anyio

from queuety_async.context import acting, running
from queuety_async.errors import InvalidTransition
from queuety_async.jobs.handler import Registry
from queuety_async.schedules.schedule import Schedules
from queuety_async.store.database import close_pool, open_pool
from queuety_async.store.listener import Listener
from queuety_async.values.retention import Retention
from queuety_async.values.units import Duration, seconds
from queuety_async.worker.alarm import Alarm
from queuety_async.worker.parts import Parts
from queuety_async.worker.running.services import Services
from queuety_async.worker.settings import WorkerSettings

SIDE_CONNECTIONS = 4
TIME_TO_STOP = 1.0
"""For cancelled handlers to end, and then again for their outcomes to be stored."""


class Worker:
    """Runs an app's jobs. It opens the app if that is not open, and can be run again once it has stopped."""

    def __init__(
        self,
        app: AbstractAsyncContextManager[object],
        registry: Registry,
        schedules: Schedules,
        settings: WorkerSettings,
        retention: Retention,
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
        self._parts: Parts | None = None
        self._task: asyncio.Task[int] | None = None
        self._exits = AsyncExitStack()
        self._drain_until = math.inf
        self._drain_changed = Alarm()
        self._is_stopping = False

    @property
    def id(self) -> int | None:
        """Its id in the view `worker_status`, while it runs."""
        return self._parts.registration.worker_id if self._parts else None

    @property
    def problems(self) -> dict[str, str]:
        """What keeps it from working, each with its cause. It is empty while the worker is healthy."""
        if self._parts is None or self._task is None or self._task.done():
            return {"Working": "the worker is not running"}
        return self._parts.health.problems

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
        """Work as `flush` does, but start only jobs that should end within `time_budget`.

        Jobs that are still running then are released.
        """
        budget = None if time_budget is None else seconds(time_budget, "time_budget")
        began = time.monotonic()
        parts = await self._start(until_idle=True)
        if budget is not None:
            headroom = self.settings.time_headroom
            parts.claimer.jobs_must_end_by = (
                began + budget - (min(5.0, budget / 10) if headroom is None else headroom)
            )
            self._end_drain_by(began + budget)
        return await self._wait()

    def stop(self, *, drain: bool = True) -> None:
        """Stop claiming. Jobs that outlast `drain_timeout` are released, and spend no attempt."""
        allowed = self.settings.drain_timeout if drain else 0
        self._end_drain_by(time.monotonic() + allowed)
        self.retire()

    def retire(self) -> None:
        """Stop claiming, and stop once the running jobs have ended, however long they take."""
        self._is_stopping = True
        if self._parts is not None:
            self._parts.status.is_draining = True
            self._parts.maintainer.report_status_now()

    def _end_drain_by(self, deadline: float) -> None:
        self._drain_until = min(self._drain_until, deadline)
        self._drain_changed.ring()

    async def _start(self, *, until_idle: bool) -> Parts:
        if self._task is not None:
            raise InvalidTransition("This worker is running already. Make another with app.worker().")
        async with AsyncExitStack() as exits:
            await exits.enter_async_context(self._app)
            session = self._registry.db.session
            pool = await open_pool(session.address, SIDE_CONNECTIONS)
            exits.push_async_callback(close_pool, pool, TIME_TO_STOP / 2)
            services = Services(self._registry, session, pool, self.settings.lease)
            parts = Parts(services, self._schedules, self.settings, self._retention)
            exits.push_async_callback(parts.connection.close)
            exits.push_async_callback(parts.runner.close)
            listener = session.part(Listener)
            listener.subscribe("work", parts.hear)
            exits.callback(listener.unsubscribe, "work", parts.hear)
            await parts.exchange.connect()
            self._exits = exits.pop_all()
        parts.status.is_draining = self._is_stopping
        parts.claimer.drains_when_out_of_memory = self.is_replaceable
        # A worker that a handler starts is no part of that handler's job, and no worker acts for an account.
        context = contextvars.copy_context()
        context.run(running.set, None)
        context.run(acting.set, None)
        # The task group lives in a task of its own. The caller's task may be cancelled at any moment, and
        # the worker must then still release its jobs.
        self._parts = parts
        self._task = asyncio.create_task(self._live(parts, until_idle), context=context)
        return parts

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
                    self._parts = self._task = None
                    self._is_stopping, self._drain_until = False, math.inf
                    await self._exits.aclose()

    async def _live(self, parts: Parts, until_idle: bool) -> int:
        """The lease outlasts the other tasks, so that no job is taken back while the worker is leaving."""
        async with anyio.create_task_group() as lease_task:
            lease_task.start_soon(parts.lease.run)
            try:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(parts.watchdog.run)
                    tasks.start_soon(parts.housekeeping.run)
                    tasks.start_soon(parts.waits.run, lambda: self.id, parts.health)
                    tasks.start_soon(parts.runner.children.end_idle_ones)
                    tasks.start_soon(self._cut_drain_short, parts, tasks.cancel_scope)
                    await self._work(parts, until_idle)
                    tasks.cancel_scope.cancel()
            finally:
                parts.runner.stop("release")
                await parts.registration.leave(
                    has_running_jobs=bool(parts.runner.running),
                    process_exits=self.owns_process,
                    timeout=TIME_TO_STOP,
                )
                parts.lease.stop()
        return parts.runner.started

    async def _work(self, parts: Parts, until_idle: bool) -> None:
        """Make exchanges until the worker has drained, or has found nothing more to do."""
        status, maintainer = parts.status, parts.maintainer
        while True:
            if parts.runner.is_idle and parts.settler.is_empty:
                if status.is_draining:
                    break
                if until_idle and not parts.housekeeping.is_busy:
                    if parts.exchange.found_nothing and maintainer.found_nothing:
                        break
                    maintainer.hurry(0.001)
            await parts.exchange.run_once()
        if status.has_unreported_attempts:
            status.is_draining = True
            maintainer.report_status_now()
            await parts.exchange.run_once()

    async def _cut_drain_short(self, parts: Parts, work: anyio.CancelScope) -> None:
        """When the time for draining is up, stop the jobs that are left, and soon give up on them."""
        while (seconds_left := self._drain_until - time.monotonic()) > 0:
            await self._drain_changed.sleep(min(seconds_left, 3600))
        parts.status.is_draining = True
        parts.runner.stop("release")
        parts.alarm.ring()
        await anyio.sleep(TIME_TO_STOP)
        if not parts.settler.is_empty or not parts.runner.running:
            await anyio.sleep(TIME_TO_STOP)
        work.cancel()

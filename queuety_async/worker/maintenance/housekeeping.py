"""The maintenance that is too slow for an exchange, or needs Python: schedules, templates and retention."""

from collections.abc import Awaitable, Callable
from functools import partial

import anyio
from anyio.abc import TaskGroup

from queuety_async.jobs.versions import forget_unused_versions
from queuety_async.schedules.firing import Firing
from queuety_async.schedules.schedule import Schedules
from queuety_async.store.connections import SchemaConnection, is_outage
from queuety_async.store.database import Session
from queuety_async.values.retention import Retention
from queuety_async.values.text import described
from queuety_async.worker.declarer import Declarer
from queuety_async.worker.health import Health
from queuety_async.worker.maintenance.retention import Sweeper
from queuety_async.worker.maintenance.templates import fill_templates
from queuety_async.worker.running.services import Services
from queuety_async.worker.running.transaction import LIMIT_IDLING

PURGE_EVERY = 60.0
RENEW_VERSIONS_EVERY = 3600.0
RETRY_AFTER = 1.0
RELEASE_OWNERLESS = "SELECT queuety.release_ownerless_jobs()"

Work = Callable[[], Awaitable[None]]


class LastDone:
    """When the last sweep and renewal that any worker of an app finished had begun, by the database's clock.

    The next worker goes on from there, so a program that calls `flush()` often doesn't repeat them each time.
    """

    def __init__(self, _: Session) -> None:
        self.swept_at = self.versions_renewed_at = 0.0


class Housekeeping:
    """Each kind of work has at most one task, and so one connection, however much of it is due."""

    def __init__(
        self,
        services: Services,
        schedules: Schedules,
        declarer: Declarer,
        retention: Retention,
        health: Health,
        on_task_end: Callable[[], None],
    ) -> None:
        self.tasks_finished = 0
        """How many tasks have succeeded. Each may have added jobs."""
        self._services = services
        self._schedules = schedules
        self._sweeper = Sweeper(services, retention)
        self._declarer = declarer
        self._health = health
        self._on_task_end = on_task_end
        self._last_done = services.session.part(LastDone)
        self._purged_at, self._versions_renewed_at = 0.0, self._last_done.versions_renewed_at
        self._tasks: TaskGroup | None = None
        self._under_way: set[str] = set()

    @property
    def is_busy(self) -> bool:
        return bool(self._under_way)

    @property
    def schedule_names(self) -> list[str]:
        return list(self._schedules.declared)

    async def run(self) -> None:
        """Own the tasks, until it is cancelled."""
        async with anyio.create_task_group() as self._tasks:
            await anyio.sleep_forever()

    def start_due(
        self,
        database_time: float,
        *,
        has_due_schedules: bool,
        has_unfilled_jobs: bool,
        workers_have_changed: bool,
    ) -> None:
        if workers_have_changed:
            self._start("Storing what the live workers declare", self._declarer.declare)
        if has_due_schedules:
            self._start("Firing schedules", self._fire)
        if has_unfilled_jobs:
            fill = partial(fill_templates, self._services.registry)
            self._start("Filling in templates", partial(self._in_transaction, fill))
        # What comes due while the last of its kind is under way stays due, and starts when that has ended.
        is_purge_due = abs(database_time - self._purged_at) >= PURGE_EVERY
        if is_purge_due and self._start("Retention", partial(self._purge, database_time)):
            self._purged_at = database_time
        is_renewal_due = abs(database_time - self._versions_renewed_at) >= RENEW_VERSIONS_EVERY
        if is_renewal_due and self._start("Publishing the versions of handlers", self._renew_versions):
            self._versions_renewed_at = database_time

    def _start(self, activity: str, work: Work) -> bool:
        """Returns whether it started."""
        if self._tasks is None or activity in self._under_way:
            return False
        self._under_way.add(activity)
        self._tasks.start_soon(self._do, activity, work, name=activity)
        return True

    async def _do(self, activity: str, work: Work) -> None:
        try:
            has_succeeded = await self._try(activity, work)
            self.tasks_finished += has_succeeded
            # Even after a success it pauses, since what is due may be locked by another worker.
            await anyio.sleep(0.001 if has_succeeded else RETRY_AFTER)
        finally:
            self._under_way.discard(activity)
            self._on_task_end()

    async def _try(self, activity: str, work: Work) -> bool:
        try:
            await work()
        except Exception as error:
            if not is_outage(error):  # The exchange reports an outage.
                self._health.failed(activity, described(error))
            return False
        self._health.worked(activity)
        return True

    async def _fire(self) -> None:
        await Firing(self._services.registry, self._schedules.declared).run(self._services.borrow)

    async def _in_transaction(self, work: Callable[[SchemaConnection], Awaitable[None]]) -> None:
        async with self._services.borrow() as connection, connection.transaction():
            await connection.fetch(LIMIT_IDLING, "10s")
            await work(connection)

    async def _renew_versions(self) -> None:
        session = self._services.session
        await self._services.registry.publish_versions(session)
        await forget_unused_versions(session)
        self._last_done.versions_renewed_at = self._versions_renewed_at

    async def _purge(self, began_at: float) -> None:
        await self._services.fetch(RELEASE_OWNERLESS)
        if abs(began_at - self._last_done.swept_at) >= PURGE_EVERY:
            await self._sweeper.sweep()
            self._last_done.swept_at = began_at

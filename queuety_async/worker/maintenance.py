"""Work that a worker does beside its exchanges: schedules, templates of SQL dispatches, and retention."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta
from functools import partial

import msgspec

from queuety_async.errors import DatabaseUnavailable, InvalidPayload
from queuety_async.jobs.dispatch import JobCall, dispatch_jobs
from queuety_async.jobs.job import Job
from queuety_async.schedules.schedule import Schedules
from queuety_async.store.connections import SchemaConnection
from queuety_async.values import codec
from queuety_async.values.text import described
from queuety_async.worker.failures import hook_spec
from queuety_async.worker.reports import Report
from queuety_async.worker.services import Services
from queuety_async.worker.transaction import LIMIT_IDLING

log = logging.getLogger("queuety")

PURGE_EVERY = 60.0
PURGE = "SELECT at, id FROM queuety.purge_expired($1, $2, $3)"
LOCK_UNFILLED = """
SELECT id, handler, payload FROM queuety.jobs WHERE status = 'unfilled' AND handler = ANY ($1::text[])
ORDER BY id LIMIT 200 FOR UPDATE SKIP LOCKED
"""
FILL = """
WITH filled AS (
    UPDATE queuety.jobs SET status = 'pending', (concurrency_group, cost_units, rate_units) = (
        SELECT f ->> 0, (f ->> 1)::bigint, (f ->> 2)::bigint
        FROM (SELECT $2::text::jsonb -> id::text AS f) AS given)
    WHERE id = ANY ($1::bigint[]) RETURNING id
)
SELECT queuety.notify_workers('j', min(id)::text) FROM filled
"""
BURY = "SELECT queuety.finish_jobs(ARRAY[$1::bigint], NULL, '{buried}', NULL, ARRAY[$2::text], NULL)"


class Maintenance:
    def __init__(
        self, services: Services, schedules: Schedules, retention: float | None, on_done: Callable[[], None]
    ) -> None:
        self._services = services
        self._schedules = schedules
        self._retention = None if retention is None else timedelta(seconds=retention)
        self._on_done = on_done
        self._purged_at = 0.0
        self.finished = 0
        """How many chores have succeeded. Each may have added jobs."""
        self._tasks: dict[str, asyncio.Task[None]] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._tasks)

    def see_to(self, report: Report) -> None:
        for name in report.schedules:
            self._start(
                f"The schedule {name!r}",
                partial(self._in_transaction, partial(self._schedules.fire, name=name)),
            )
        if report.has_unfilled:
            self._start("Filling templates", partial(self._in_transaction, self._fill))
        if report.chores_at is not None and report.chores_at - self._purged_at >= PURGE_EVERY:
            self._purged_at = report.chores_at
            self._start("Retention", self._purge)

    async def stop(self) -> None:
        tasks = list(self._tasks.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _start(self, what: str, chore: Callable[[], Awaitable[None]]) -> None:
        if what not in self._tasks:
            self._tasks[what] = asyncio.create_task(self._do(what, chore))

    async def _do(self, what: str, chore: Callable[[], Awaitable[None]]) -> None:
        try:
            await chore()
            self.finished += 1
            await asyncio.sleep(0.001)  # another worker may hold what is due
        except Exception as error:
            level = logging.DEBUG if isinstance(error, DatabaseUnavailable) else logging.ERROR
            log.log(level, "%s failed, and will be tried again: %r", what, described(error))
            await asyncio.sleep(1)
        finally:
            del self._tasks[what]
            self._on_done()

    async def _in_transaction(self, chore: Callable[[SchemaConnection], Awaitable[None]]) -> None:
        async with self._services.borrow() as link, link.transaction():
            await link.fetch(LIMIT_IDLING, "10s")
            await chore(link)

    async def _fill(self, link: SchemaConnection) -> None:
        registry = self._services.registry
        jobs = {name: handler for name, handler in registry.handlers.items() if isinstance(handler, Job)}
        filled = {}
        for id, name, payload in await link.fetch(LOCK_UNFILLED, list(jobs)):
            try:
                codec.reader(dict, f"The payload of {name!r}")(payload)
                spec = jobs[name].recipe.call(payload, codec.decode).spec
                filled[id] = (spec.concurrency_group, spec.cost_units, spec.rate_units)
            except InvalidPayload as error:
                await link.fetch(BURY, id, described(error))
                if (hook := hook_spec(jobs[name])) is not None:
                    hook = msgspec.structs.replace(hook, queue=jobs[name].declared.complete().queue)
                    await dispatch_jobs(
                        registry, [JobCall(hook, codec.dump({"job_id": id}), codec.decode)], link.connection
                    )
        if filled:
            await link.fetch(FILL, list(filled), codec.dump(filled))

    async def _purge(self) -> None:
        after, after_id = datetime.min.replace(tzinfo=UTC), 0
        while after_id is not None:
            [(after, after_id)] = await self._services.fetch(PURGE, self._retention, after, after_id)

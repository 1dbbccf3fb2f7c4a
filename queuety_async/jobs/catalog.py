"""`app.jobs`: find and dispatch jobs, and act on many at once."""

import builtins
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, TypeVar, Unpack

import msgspec

from queuety_async.errors import InvalidPayload, NotFound
from queuety_async.jobs.dispatch import JobCall, dispatch_job, dispatch_jobs
from queuety_async.jobs.filters import JobFilters, select_jobs, select_to_act_on
from queuety_async.jobs.handle import JobHandle
from queuety_async.jobs.handler import Registry
from queuety_async.jobs.job import DispatchOptions, Job, Recipe
from queuety_async.jobs.options import Options
from queuety_async.jobs.status import LIST_STATUSES, JobStatus, job_status
from queuety_async.jobs.versions import refuse_if_no_version_fits, refuse_unless_it_may_fit
from queuety_async.recording import recorded_in_bodies
from queuety_async.store.database import AnyConnection
from queuety_async.store.paging import OnProgress, checked_id
from queuety_async.values import codec
from queuety_async.values.text import checked_name
from queuety_async.values.units import Duration

R = TypeVar("R")

FIND_HANDLER = "SELECT options::text, defaults FROM queuety.handlers WHERE name = $1 AND NOT is_step"
RETRY = "SELECT queuety.retry_jobs($1)"
CANCEL_UNLOCKED = "SELECT cancelled, locked FROM queuety.cancel_unlocked_jobs($1, $2)"
CANCEL_ONE = "SELECT queuety.cancel_lone_job($1, $2)"
DELETE = "SELECT queuety.delete_unawaited_jobs($1)"
CANCELLED = "cancel_all() was called"
BATCH = 2000


@recorded_in_bodies
class Jobs:
    """`app.jobs`: find jobs, dispatch them by name, and act on many at once."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._db = registry.db

    def get(self, job_id: int) -> JobHandle[Any]:
        """Make a job's handle, with no I/O. Its result comes back as plain JSON values."""
        return JobHandle(self._db, checked_id(job_id, "job"))

    async def dispatch(
        self, name: str, payload: Mapping[str, Any] | None = None, /, **options: Unpack[DispatchOptions]
    ) -> JobHandle[Any]:
        """Dispatch by name, with the options of the app that last published that handler."""
        return await dispatch_job(self._registry, await self.call_by_name(name, payload, **options))

    async def call_by_name(
        self, name: str, payload: Mapping[str, Any] | None = None, /, **options: Unpack[DispatchOptions]
    ) -> JobCall[Any]:
        """What the handler's `bind()` would give, for `dispatch_many` or a schedule."""
        name = checked_name(name, "a handler's name")
        if not isinstance(payload, Mapping | None) or not all(isinstance(key, str) for key in payload or ()):
            raise InvalidPayload(f"The payload of {name!r} must map its parameters' names to their values.")
        if isinstance(local := self._registry.handlers.get(name), Job):
            recipe = local.options(**options).recipe if options else local.recipe
            text = local.signature.encode_payload(dict(payload or {}))
            await refuse_unless_it_may_fit(self._db.session, name, local.signature, text)
        else:
            rows = await self._db.session.dedicated.fetch(FIND_HANDLER, name)
            if not rows:
                raise NotFound(f"No job handler named {name!r} is known. Open an app that declares it first.")
            recipe = Recipe(
                name, msgspec.json.decode(rows[0][0], type=Options), options, lambda _: rows[0][1]
            )
            text = codec.encode(dict(payload or {}), f"The payload of {name!r}")
            await refuse_if_no_version_fits(self._db.session, name, text)
        return recipe.call(text, codec.decode)

    async def dispatch_many(
        self, calls: Iterable[JobCall[R]], *, connection: AnyConnection = None
    ) -> builtins.list[JobHandle[R]]:
        """Store all of the jobs or none, and return their handles in order."""
        return await dispatch_jobs(self._registry, calls, connection)

    async def list(self, *, limit: int = 100, **filters: Unpack[JobFilters]) -> builtins.list[JobStatus]:
        """The newest jobs that match. For the next page, pass the last one's id as `before`."""
        return [job_status(row) for row in await select_jobs(self._db, filters).page(LIST_STATUSES, limit)]

    async def count(self, *, limit: int | None = None, **filters: Unpack[JobFilters]) -> int:
        """How many jobs match. It stops counting at `limit`."""
        return await select_jobs(self._db, filters).count(limit)

    async def retry_all(self, *, on_progress: OnProgress = None, **filters: Unpack[JobFilters]) -> int:
        """Retry the buried jobs that match, or with that `status` the cancelled ones. Returns how many."""
        jobs = select_to_act_on(self._db, filters, "retry")
        return await jobs.apply(partial(self._call, RETRY), BATCH, on_progress)

    async def retry_buried(
        self, *, name: str | None = None, queue: str | None = None, on_progress: OnProgress = None
    ) -> int:
        """The same as `retry_all`, with only these filters."""
        return await self.retry_all(name=name, queue=queue, on_progress=on_progress)

    async def cancel_all(self, *, on_progress: OnProgress = None, **filters: Unpack[JobFilters]) -> int:
        """Cancel the unfinished jobs that match, also those that are running. Returns how many."""
        jobs = select_to_act_on(self._db, filters, "cancel")
        return await jobs.apply(self._cancel, BATCH // 4, on_progress)

    async def purge(
        self, *, older_than: Duration = 0, on_progress: OnProgress = None, **filters: Unpack[JobFilters]
    ) -> int:
        """Delete the jobs that match and have one final `status`, by default completed. Returns how many."""
        jobs = await select_to_act_on(self._db, filters, "purge").ended_before(older_than)
        return await jobs.apply(partial(self._call, DELETE), BATCH, on_progress)

    async def _cancel(self, ids: builtins.list[int]) -> int:
        [reply] = await self._db.fetch(CANCEL_UNLOCKED, ids, CANCELLED)
        count: int = reply["cancelled"]
        for job_id in reply["locked"]:
            count += await self._call(CANCEL_ONE, job_id, CANCELLED)
        return count

    async def _call(self, sql: str, *arguments: object) -> int:
        [(count,)] = await self._db.fetch(sql, *arguments)
        return int(count)

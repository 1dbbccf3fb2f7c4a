"""`app.jobs`: find, dispatch and remove jobs."""

import builtins
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, Unpack

import msgspec

from queuety_async.errors import InvalidPayload, NotFound
from queuety_async.jobs.dispatch import JobCall, dispatch_job, dispatch_jobs
from queuety_async.jobs.handle import JobHandle
from queuety_async.jobs.handler import Registry
from queuety_async.jobs.job import DispatchOptions, Job, Recipe
from queuety_async.jobs.options import Options, one_of
from queuety_async.jobs.status import LIST_STATUSES, JobState, JobStatus, job_status
from queuety_async.recording import recorded_in_bodies
from queuety_async.store.database import AnyConnection
from queuety_async.store.paging import checked_id, fetch_page
from queuety_async.values import codec
from queuety_async.values.tags import checked_tags
from queuety_async.values.text import checked_name
from queuety_async.values.units import Duration, seconds

R = TypeVar("R")
ENDED = (JobState.COMPLETED, JobState.BURIED, JobState.CANCELLED)

FIND_HANDLER = "SELECT options::text, defaults FROM queuety.handlers WHERE name = $1 AND NOT is_step"
# Jobs that end after the first batch began are left alone, so that a job can't be retried for ever.
EACH_FINISHED = """
WITH batch AS (
    SELECT array_agg(id) AS ids FROM (
        SELECT id FROM queuety.finished_jobs AS f
        WHERE id > $1 AND status = $2 AND run_id IS NULL AND finished_at <= $3
            AND ($4::text IS NULL OR handler = $4) AND ($5::text IS NULL OR queue = $5) {spared}
        ORDER BY id LIMIT 2000
    ) AS found
)
SELECT ids[cardinality(ids)], queuety.{action}(ids) FROM batch WHERE ids IS NOT NULL
"""
RETRY = EACH_FINISHED.format(action="retry_jobs", spared="")
PURGE = EACH_FINISHED.format(
    action="delete_jobs", spared="AND NOT EXISTS (SELECT FROM queuety.jobs WHERE after_id = f.id OFFSET 0)"
)


@recorded_in_bodies
class Jobs:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._db = registry.db

    def get(self, job_id: int) -> JobHandle[Any]:
        """A handle, with no I/O. Its result comes back as plain JSON values."""
        return JobHandle(self._db, checked_id(job_id, "job"))

    async def dispatch(
        self, name: str, payload: Mapping[str, Any] | None = None, /, **options: Unpack[DispatchOptions]
    ) -> JobHandle[Any]:
        """Dispatch by name, with the options of the app that last published that handler."""
        name = checked_name(name, "a handler's name")
        if not isinstance(payload, Mapping | None) or not all(isinstance(key, str) for key in payload or ()):
            raise InvalidPayload(f"The payload of {name!r} must map its parameters' names to their values.")
        if isinstance(local := self._registry.handlers.get(name), Job):
            recipe = local.options(**options).recipe if options else local.recipe
            text = local.signature.encode_payload(dict(payload or {}))
        else:
            rows = await self._db.session.dedicated.fetch(FIND_HANDLER, name)
            if not rows:
                raise NotFound(f"No job handler named {name!r} is known. Open an app that declares it first.")
            recipe = Recipe(
                name, msgspec.json.decode(rows[0][0], type=Options), options, lambda _: rows[0][1]
            )
            text = codec.encode(dict(payload or {}), f"The payload of {name!r}")
        return await dispatch_job(self._registry, recipe.call(text, codec.decode))

    async def dispatch_many(
        self, calls: Iterable[JobCall[R]], *, connection: AnyConnection = None
    ) -> builtins.list[JobHandle[R]]:
        """Store all of the jobs or none, and return their handles in order."""
        return await dispatch_jobs(self._registry, calls, connection)

    async def list(
        self,
        *,
        status: JobState | str | None = None,
        name: str | None = None,
        queue: str | None = None,
        concurrency_group: str | None = None,
        group: str | None = None,
        workflow_id: int | None = None,
        account: str | None = None,
        tags: Mapping[str, str] | None = None,
        before: int | None = None,
        limit: int = 100,
    ) -> builtins.list[JobStatus]:
        """The newest jobs that match. For the next page, pass the last one's id as `before`.

        `group` matches a job's `concurrency_group`, or any group in its `uses`.
        """
        filters = {
            "status = {}": None if status is None else one_of(status, "status", tuple(JobState)),
            "name = {}": _filter(name, "name"),
            "queue = {}": _filter(queue, "queue"),
            "concurrency_group = {}": _filter(concurrency_group, "concurrency_group"),
            "(concurrency_group = {0} OR uses ? {0})": _filter(group, "group"),
            "workflow_id = {}": None if workflow_id is None else checked_id(workflow_id, "run"),
            "account = {}": _filter(account, "account"),
            "tags @> {}::text::jsonb": codec.dump(checked_tags(tags)) if tags else None,
        }
        return [job_status(row) for row in await fetch_page(self._db, LIST_STATUSES, filters, before, limit)]

    async def retry_buried(
        self,
        *,
        name: str | None = None,
        queue: str | None = None,
        on_progress: Callable[[int], object] | None = None,
    ) -> int:
        """Retry the buried jobs that are not part of a run, and return how many."""
        return await self._each(RETRY, JobState.BURIED, 0, name, queue, on_progress)

    async def purge(
        self,
        *,
        status: JobState | str = JobState.COMPLETED,
        older_than: Duration = 0,
        name: str | None = None,
        queue: str | None = None,
        on_progress: Callable[[int], object] | None = None,
    ) -> int:
        """Delete finished jobs of one status, and return how many. A run's jobs go only with the run."""
        return await self._each(
            PURGE, one_of(status, "the status to purge", ENDED), older_than, name, queue, on_progress
        )

    async def _each(
        self,
        sql: str,
        status: str,
        age: Duration,
        name: str | None,
        queue: str | None,
        on_progress: Callable[[int], object] | None,
    ) -> int:
        age = seconds(age, "older_than", allow_zero=True)
        name, queue = _filter(name, "name"), _filter(queue, "queue")
        [(until,)] = await self._db.fetch("SELECT queuety.now() - $1 * interval '1 second'", age)
        last = count = 0
        while rows := await self._db.fetch(sql, last, status, until, name, queue):
            last, count = rows[0][0], count + rows[0][1]
            if on_progress is not None:
                on_progress(count)
        return count


def _filter(value: str | None, what: str) -> str | None:
    return None if value is None else checked_name(value, what)

"""The filters by which jobs are listed, counted and acted on."""

from collections.abc import Mapping
from typing import TypedDict

from queuety_async.jobs.options import PERMIT_HANDLER, one_of
from queuety_async.jobs.status import JobState
from queuety_async.store.database import Database
from queuety_async.store.paging import NO_VALUE, Selection, checked_id, refuse_unknown_filters
from queuety_async.values import codec
from queuety_async.values.tags import checked_tags
from queuety_async.values.text import checked_name
from queuety_async.values.units import whole

# This is true of every job that is processing or cancelled, and spares the search a walk of the backlog.
FINISHED_OR_RUNNING = """
(finished_at IS NOT NULL OR id = ANY (ARRAY(SELECT id FROM queuety.active_jobs)))
"""


class JobFilters(TypedDict, total=False):
    """A job must match all that are given. `None` is the same as leaving one out."""

    status: JobState | str | None
    name: str | None
    queue: str | None
    concurrency_group: str | None
    group: str | None
    """Its `concurrency_group`, or any group in its `uses`."""
    ordered_by: str | None
    workflow_id: int | None
    account: str | None
    tags: Mapping[str, str] | None
    after: int | None
    """Only ids above this, which bounds a search that few jobs match."""
    before: int | None
    """Only ids below this."""


def select_jobs(db: Database, filters: JobFilters) -> Selection:
    refuse_unknown_filters(filters, JobFilters)
    status, run_id, tags = filters.get("status"), filters.get("workflow_id"), filters.get("tags")
    after, before = filters.get("after"), filters.get("before")
    status = None if status is None else one_of(status, "status", tuple(JobState))

    def named(filter: str) -> str | None:
        value = filters.get(filter)
        return None if value is None else checked_name(value, filter)

    conditions = {
        f"name <> '{PERMIT_HANDLER}'": NO_VALUE,
        "status = {}": status,
        "name = {}": named("name"),
        "queue = {}": named("queue"),
        "concurrency_group = {}": named("concurrency_group"),
        "(concurrency_group = {0} OR uses ? {0})": named("group"),
        "ordered_by = {}": named("ordered_by"),
        "workflow_id = {}": None if run_id is None else checked_id(run_id, "run"),
        "account = {}": named("account"),
        "tags @> {}::text::jsonb": codec.dump(checked_tags(tags)) if tags else None,
        "id > {}": None if after is None else checked_id(after, "job"),
        "id < {}": None if before is None else whole(before, "before", minimum=0),
        FINISHED_OR_RUNNING: NO_VALUE if status in (JobState.PROCESSING, JobState.CANCELLED) else None,
    }
    return Selection(db, "job_status", conditions)

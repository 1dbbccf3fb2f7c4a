"""The filters by which jobs are listed, counted and acted on."""

from collections.abc import Mapping
from typing import Literal, TypedDict

from queuety_async.errors import InvalidDefinition
from queuety_async.jobs.options import PERMIT_HANDLER, one_of
from queuety_async.jobs.status import JobState
from queuety_async.store.database import Database
from queuety_async.store.paging import NO_VALUE, Selection, checked_id, refuse_unknown_filters
from queuety_async.values import codec
from queuety_async.values.tags import checked_tags
from queuety_async.values.text import checked_name
from queuety_async.values.units import whole

Verb = Literal["retry", "cancel", "purge"]

STATUSES_TO: dict[Verb, tuple[JobState, ...]] = {
    "retry": (JobState.BURIED, JobState.CANCELLED),
    "cancel": (JobState.SCHEDULED, JobState.PENDING, JobState.PROCESSING),
    "purge": (JobState.COMPLETED, JobState.BURIED, JobState.CANCELLED),
}
"""What each action can be taken on. With no status, a cancel takes all of these, and the others the first."""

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
    return Selection(db, "job_status", _conditions(filters, is_used="uses ? {0}"))


def select_to_act_on(db: Database, filters: JobFilters, verb: Verb) -> Selection:
    """Those that match, are no part of a run, and are in a status that the action applies to."""
    if (run_id := filters.get("workflow_id")) is not None:
        raise InvalidDefinition(f"The steps of a run go only with it. To {verb} them, {verb} run {run_id}.")
    if (status := filters.get("status")) is not None:
        one_of(status, f"the status to {verb}", STATUSES_TO[verb])
    elif verb != "cancel":
        filters = filters | {"status": STATUSES_TO[verb][0]}
    jobs = Selection(db, "plain_jobs", _conditions(filters, is_used="{0} = ANY (uses_groups)"))
    return jobs.where(
        "finished_at IS NULL AND NOT is_stopping" if verb == "cancel" else "finished_at IS NOT NULL"
    )


def _conditions(filters: JobFilters, is_used: str) -> dict[str, object]:
    """`is_used` is the view's test for a group in a job's `uses`."""
    refuse_unknown_filters(filters, JobFilters)
    status, run_id, tags = filters.get("status"), filters.get("workflow_id"), filters.get("tags")
    after, before = filters.get("after"), filters.get("before")
    status = None if status is None else one_of(status, "status", tuple(JobState))

    def named(filter: str) -> str | None:
        value = filters.get(filter)
        return None if value is None else checked_name(value, filter)

    return {
        f"name <> '{PERMIT_HANDLER}'": NO_VALUE,
        "status = {}": status,
        "name = {}": named("name"),
        "queue = {}": named("queue"),
        "concurrency_group = {}": named("concurrency_group"),
        f"(concurrency_group = {{0}} OR {is_used})": named("group"),
        "ordered_by = {}": named("ordered_by"),
        "workflow_id = {}": None if run_id is None else checked_id(run_id, "run"),
        "account = {}": named("account"),
        "tags @> {}::text::jsonb": codec.dump(checked_tags(tags)) if tags else None,
        "id > {}": None if after is None else checked_id(after, "job"),
        "id < {}": None if before is None else whole(before, "before", minimum=0),
        FINISHED_OR_RUNNING: NO_VALUE if status in (JobState.PROCESSING, JobState.CANCELLED) else None,
    }

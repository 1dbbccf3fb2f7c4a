"""The list of jobs, and one job's page."""

from typing import Any

from starlette.exceptions import HTTPException

from queuety_async.dashboard import excerpts
from queuety_async.dashboard.fields import LARGEST
from queuety_async.dashboard.filters import STATUSES, filter_fields, read_filters
from queuety_async.dashboard.pages.run import find_run
from queuety_async.dashboard.pages.visit import PAGE, Listing, Values, Visit
from queuety_async.jobs.status import JobState, JobStatus
from queuety_async.operations.many import verbs_for

WINDOW = 400_000
"""Among this many jobs or more, a search that no index serves looks at so many ids for each page."""
INDEXED_STATUSES = (JobState.PROCESSING, JobState.BURIED, JobState.CANCELLED)

# The table sizes are the planner's estimates. A status other than completed is only in the table `jobs`.
FIND_WINDOW = """
SELECT edge, EXISTS (SELECT FROM queuety.job_status WHERE id <= edge) AS has_older FROM (
    SELECT id - $2 AS edge FROM queuety.job_status WHERE id < $1 ORDER BY id DESC LIMIT 1
) AS newest WHERE $2 < (
    SELECT sum(reltuples) FROM pg_class
    WHERE oid = 'queuety.jobs'::regclass OR oid = 'queuety.finished_jobs'::regclass AND $3)
"""
BATCH = """
SELECT id FROM queuety.jobs WHERE status = 'processing' AND worker_id = $1 AND batch_id = $2 ORDER BY id
"""


async def jobs(visit: Visit) -> Values:
    listing: Listing[JobStatus] = Listing()
    hidden_id, verbs = None, []
    with visit.noting_problems():
        filters = read_filters(visit.fields, "jobs")
        if (job_id := visit.fields.number("id", "A job's id")) is None:
            listing = await _search(visit, filters)
            verbs = [] if visit.is_on_later_page else verbs_for("jobs", filters)
        elif found := await visit.app.jobs.list(**filters, after=job_id - 1, before=job_id + 1):
            listing = Listing(found)
        elif await _find_job(visit, job_id):
            hidden_id = job_id
    return {
        "query": visit.typed("id", *filter_fields("jobs")),
        "statuses": STATUSES["jobs"],
        "verbs": verbs,
        "listing": listing,
        "is_cut_short": listing.next is not None and len(listing.rows) < PAGE,
        "window": WINDOW,
        "hidden_id": hidden_id,
        "lost": await visit.monitor.lost_jobs(),
    }


async def _search(visit: Visit, filters: dict[str, Any]) -> Listing[JobStatus]:
    edge, status = None, filters["status"]
    if any(filters.values()) and filters["workflow_id"] is None and status not in INDEXED_STATUSES:
        has_finished = status in (None, JobState.COMPLETED)
        for window in await visit.app.db.fetch(FIND_WINDOW, visit.before or LARGEST, WINDOW, has_finished):
            edge = window["edge"] if window["has_older"] else None
    rows = await visit.app.jobs.list(**filters, after=edge, before=visit.before, limit=PAGE + 1)
    return visit.newest_first(rows) if len(rows) > PAGE else visit.paged(rows, edge)


async def job(visit: Visit) -> Values:
    job_id = visit.fields.required_number("id", "A job's id")
    why = await visit.app.jobs.get(job_id).explain()
    if (found := await _find_job(visit, job_id)) is None:
        # Either it has just been purged, which this reports, or a reservation has led to a permit.
        await visit.app.jobs.get(job_id).status()
        raise HTTPException(303, "That is a permit.", {"Location": "../permits"})
    failed_run = None
    if found.workflow_id is not None and found.status is JobState.BURIED:
        run = await find_run(visit.app.workflows, found.workflow_id)
        if run and await excerpts.can_retry(visit.app.db, run):
            failed_run = run
    return await excerpts.job_values(visit.app.db, found) | {
        "job": found,
        "why": why,
        "failed_run": failed_run,
        "batch": [id for (id,) in await visit.app.db.fetch(BATCH, found.worker_id, found.batch_id)],
        "lost": await visit.monitor.lost_jobs(),
    }


async def _find_job(visit: Visit, job_id: int) -> JobStatus | None:
    """A list leaves out the payload and the result, which `status()` would fetch whole."""
    return next(iter(await visit.app.jobs.list(after=job_id - 1, before=job_id + 1)), None)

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
"""A search that no index serves looks at up to this many jobs for each page."""
INDEXED_STATUSES = (JobState.PROCESSING, JobState.BURIED, JobState.CANCELLED)
HOPS = 40

# This steps back through the ids, and at each hop goes on from the next id that exists. So a gap, such as the
# one that a restart of the database leaves, costs one hop and not the whole window.
FIND_EDGE = f"""
WITH RECURSIVE hops AS (
    SELECT $1::bigint AS edge, 0 AS number
    UNION ALL
    SELECT greatest(
        (SELECT max(id) FROM queuety.jobs WHERE id <= edge AND $3),
        (SELECT max(id) FROM queuety.finished_jobs WHERE id <= edge AND $4)) - $2, number + 1
    FROM hops WHERE number <= {HOPS} AND edge IS NOT NULL
)
SELECT edge FROM hops WHERE number = {HOPS} AND (SELECT edge FROM hops WHERE number > {HOPS}) IS NOT NULL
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
        tables = status != JobState.COMPLETED, status in (None, JobState.COMPLETED)
        start, hop = (visit.before or LARGEST) - 1, max(1, WINDOW // HOPS)
        edge = next((id for (id,) in await visit.app.db.fetch(FIND_EDGE, start, hop, *tables)), None)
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

"""The list of jobs, and one job's page."""

from typing import Any

from queuety_async.dashboard import excerpts
from queuety_async.dashboard.pages.run import can_retry, find_run
from queuety_async.dashboard.pages.visit import PAGE, Listing, Values, Visit
from queuety_async.errors import NotFound
from queuety_async.jobs.status import JobState, JobStatus


async def jobs(visit: Visit) -> Values:
    fields = visit.fields
    listing: Listing[JobStatus] = Listing()
    hidden_id = None
    with visit.noting_problems():
        group = fields.name("group", "The group's name")
        filters: dict[str, Any] = {
            "status": fields.choice("status", "The status", tuple(JobState)),
            "name": fields.name("name", "The handler's name"),
            "queue": fields.name("queue", "The queue's name"),
            "workflow_id": fields.number("run", "A run's id"),
        }
        if (job_id := fields.number("id", "A job's id")) is None:
            listing = visit.newest_first(
                await visit.app.jobs.list(**filters, group=group, before=visit.before, limit=PAGE + 1)
            )
        elif found := await _find_job(visit, job_id):
            is_in_group = group in (None, found.concurrency_group, *found.uses)
            if is_in_group and all(
                value in (None, getattr(found, field)) for field, value in filters.items()
            ):
                listing = Listing([found])
            else:
                hidden_id = job_id
    return {
        "query": visit.typed("id", "status", "name", "queue", "group", "run"),
        "statuses": list(JobState),
        "listing": listing,
        "hidden_id": hidden_id,
        "lost": await visit.monitor.lost_jobs(),
    }


async def job(visit: Visit) -> Values:
    job_id = visit.fields.required_number("id", "A job's id")
    why = await visit.app.jobs.get(job_id).explain()
    if (found := await _find_job(visit, job_id)) is None:
        raise NotFound(f"Job {job_id} has just been purged.")
    failed_run = None
    if found.workflow_id is not None and found.status is JobState.BURIED:
        run = await find_run(visit.app.workflows, found.workflow_id)
        if run and can_retry(run, await excerpts.step_histories(visit.app.db, run.id)):
            failed_run = run
    return await excerpts.job_values(visit.app.db, found) | {
        "job": found,
        "why": why,
        "failed_run": failed_run,
        "lost": await visit.monitor.lost_jobs(),
    }


async def _find_job(visit: Visit, job_id: int) -> JobStatus | None:
    """A list leaves out the payload and the result, which `status()` would fetch whole."""
    return next(
        (job for job in await visit.app.jobs.list(before=job_id + 1, limit=1) if job.id == job_id), None
    )

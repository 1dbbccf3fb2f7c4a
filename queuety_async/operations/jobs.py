"""Retry and cancel jobs."""

from datetime import datetime

from msgspec import UNSET, UnsetType

from queuety_async.app import Queuety
from queuety_async.jobs.status import JobState, JobStatus
from queuety_async.operations.result import Result, refuse_if_changed


async def retry(app: Queuety, job_id: int, *, seen: datetime | UnsetType = UNSET) -> Result[JobStatus]:
    """`seen` is when the job ended."""
    job = app.jobs.get(job_id)
    if seen is not UNSET and (ended_at := (await job.status()).finished_at):
        refuse_if_changed(seen, ended_at, f"Job {job_id} has been retried already, and has ended again")
    await job.retry()
    return Result(await job.status(), f"Job {job_id} will run again.")


async def cancel(app: Queuety, job_id: int) -> Result[JobStatus]:
    job = app.jobs.get(job_id)
    was_cancelled = (await job.status()).status is JobState.CANCELLED
    await job.cancel()
    status = await job.status()
    text = f"Job {job_id} {'was cancelled already' if was_cancelled else 'is cancelled'}."
    if status.finished_at is None:
        text += " It keeps its units until its handler has stopped."
    return Result(status, text)

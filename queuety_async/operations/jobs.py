"""Retry and cancel jobs."""

from datetime import datetime

from msgspec import UNSET, UnsetType

from queuety_async.app import Queuety
from queuety_async.jobs.status import JobState, JobStatus
from queuety_async.operations.result import ActionResult, refuse_if_changed


async def retry(app: Queuety, job_id: int, *, seen: datetime | UnsetType = UNSET) -> ActionResult[JobStatus]:
    """`seen` is when the job ended."""
    job = app.jobs.get(job_id)
    if seen is not UNSET and (ended_at := (await job.status()).finished_at):
        refuse_if_changed(seen, ended_at, f"Job {job_id} has been retried already, and has ended again")
    await job.retry()
    return ActionResult(await job.status(), f"Job {job_id} will run again.")


async def cancel(app: Queuety, job_id: int, *, seen: datetime | UnsetType = UNSET) -> ActionResult[JobStatus]:
    """`seen` is when the job was buried, for one that holds an `ordered_by` key."""
    job = app.jobs.get(job_id)
    before = await job.status()
    was_cancelled = before.status is JobState.CANCELLED
    if not was_cancelled:
        refuse_if_changed(seen, before.finished_at, f"Job {job_id} has been retried meanwhile")
    await job.cancel()
    status = await job.status()
    text = f"Job {job_id} {'was cancelled already' if was_cancelled else 'is cancelled'}."
    if status.finished_at is None:
        text += " It keeps its units until its handler has stopped."
    elif before.status is JobState.BURIED:
        text += f" The jobs behind it with the key {before.ordered_by!r} go on."
    return ActionResult(status, text)

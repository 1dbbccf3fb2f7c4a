"""What can be read about a job."""

from datetime import datetime
from enum import StrEnum
from typing import Any

import msgspec

from queuety_async.jobs.options import Priority
from queuety_async.values import codec


class JobState(StrEnum):
    SCHEDULED = "scheduled"
    PENDING = "pending"
    PROCESSING = "processing"
    COMPLETED = "completed"
    BURIED = "buried"
    CANCELLED = "cancelled"


class JobStatus(msgspec.Struct, frozen=True):
    """A row of the view `job_status`. In a list, `payload` and `result` are left out."""

    id: int
    name: str
    status: JobState
    queue: str
    priority: Priority
    concurrency_group: str | None
    concurrency_limit: int | None
    cost_units: int
    rate_units: int
    attempts: int
    max_attempts: int
    error: str | None
    traceback: str | None
    workflow_id: int | None
    step_name: str | None
    index: int | None
    after_id: int | None
    worker_id: int | None
    created_at: datetime
    run_at: datetime | None
    started_at: datetime | None
    finished_at: datetime | None
    spend: int
    account: str | None = None
    parent_workflow_id: int | None = None
    ordered_by: str | None = None
    batch_id: int | None = None
    tags: dict[str, str] = {}
    uses: dict[str, int] = {}
    progress: Any = None
    payload: Any = None
    result: Any = None


VALUES = ("tags", "uses", "progress", "payload", "result")
COLUMNS = ", ".join(name for name in JobStatus.__struct_fields__ if name not in VALUES)
USES = "coalesce(uses::text, '{}') AS uses"
LIST_STATUSES = f"SELECT {COLUMNS}, tags::text, {USES}, progress::text FROM queuety.job_status"
READ_STATUS = f"""
SELECT {COLUMNS}, tags::text, {USES}, progress::text, payload::text, result::text
FROM queuety.job_status WHERE id = $1
"""


def job_status(row: Any) -> JobStatus:
    fields: dict[str, Any] = dict(row, status=JobState(row["status"]), tags=row["tags"] or "{}")
    for name in VALUES:
        if fields.get(name) is not None:
            try:
                fields[name] = codec.decode(fields[name])
            except (msgspec.DecodeError, RecursionError):
                continue  # SQL can dispatch JSON that Python can't hold, which is shown as its text
    return JobStatus(**fields)


class Explanation(msgspec.Struct, frozen=True):
    """Why a job waits, as in the view `waiting_jobs`. For one that doesn't, `reason` is its status."""

    reason: str
    detail: str
    scope: str | None = None
    used: int | None = None
    reserved: int | None = None
    allowed: int | None = None
    needed: int | None = None
    until: datetime | None = None

    def __str__(self) -> str:
        return self.detail

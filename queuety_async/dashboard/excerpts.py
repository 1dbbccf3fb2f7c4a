"""What the pages of a job and of a run show of its values, history, stream and artifacts."""

from typing import Any

import msgspec

from queuety_async.jobs.status import JobStatus
from queuety_async.monitoring.excerpt import excerpt
from queuety_async.store.database import Database

TIMELINE = 100
CHUNKS = 50
ARTIFACTS = 50


JOB = f"""
SELECT {excerpt("payload")}, {excerpt("progress")}, {excerpt("result")}
FROM queuety.job_status WHERE id = $1
"""
STATE = f"SELECT {excerpt('state')} FROM queuety.run_status WHERE id = $1"
RESULT = f"SELECT {excerpt('result')} FROM queuety.runs WHERE id = $1"
HAS_UNDONE = "SELECT FROM queuety.runs WHERE id = $1 AND progress::jsonb @> '{\"has_undone\": true}'"
EVENTS = f"""
SELECT position, transition, kind, step_name, at, detail, {excerpt("output", 2000)} FROM (
    SELECT * FROM queuety.workflow_events WHERE workflow_id = $1 ORDER BY position DESC LIMIT {TIMELINE}
) AS latest ORDER BY position
"""
STEP_HISTORIES = """
SELECT DISTINCT ON (step_name) step_name, kind AS last_kind, detail AS last_detail,
    count(*) FILTER (WHERE kind = 'transition') OVER (PARTITION BY step_name) AS visits
FROM queuety.history WHERE run_id = $1 AND kind IN ('transition', 'compensation', 'compensation_failed')
ORDER BY step_name, position DESC
"""
LAST_CHUNKS = f"""
SELECT id, step_name, index, attempt, {excerpt("data", 2000)} FROM (
    SELECT * FROM queuety.chunks WHERE {{where}} ORDER BY id DESC LIMIT {CHUNKS}
) AS latest ORDER BY id
"""
RUN_CHUNKS = LAST_CHUNKS.format(where="run_id = $1")
STEP_CHUNKS = LAST_CHUNKS.format(where="run_id = $2 AND job_id = $1")
JOB_CHUNKS = LAST_CHUNKS.format(where="stream_id = $1 AND run_id IS NULL")
FIRST_ARTIFACTS = f"""
SELECT name, {excerpt("value", 5000)} FROM queuety.attachments WHERE owner_id = $1 AND kind = $2
ORDER BY name LIMIT {ARTIFACTS}
"""


class StepHistory(msgspec.Struct, frozen=True):
    """How often a step has been completed, and the last entry that completed or compensated it."""

    step_name: str
    last_kind: str
    last_detail: str | None
    visits: int

    @property
    def was_compensated(self) -> bool:
        return self.last_kind != "transition"


async def step_histories(db: Database, run_id: int) -> dict[str, StepHistory]:
    return {row["step_name"]: StepHistory(**row) for row in await db.fetch(STEP_HISTORIES, run_id)}


async def can_retry(db: Database, run: Any) -> bool:
    """A run that may have undone some of its work can't go on from where it failed."""
    return run.status == "failed" and not await db.fetch(HAS_UNDONE, run.id)


async def function_result(db: Database, run_id: int) -> str | None:
    return next((result for (result,) in await db.fetch(RESULT, run_id)), None)


async def job_values(db: Database, job: JobStatus) -> dict[str, Any]:
    if job.workflow_id is None:
        chunks = await db.fetch(JOB_CHUNKS, job.id)
    else:
        chunks = await db.fetch(STEP_CHUNKS, job.id, job.workflow_id)
    texts = next((dict(row) for row in await db.fetch(JOB, job.id)), {})
    return {"texts": texts} | await _output(db, chunks, job.id, "job_artifact")


async def run_values(db: Database, run_id: int) -> dict[str, Any]:
    return {
        "state": next((state for (state,) in await db.fetch(STATE, run_id)), None),
        "events": [dict(row) for row in await db.fetch(EVENTS, run_id)],
    } | await _output(db, await db.fetch(RUN_CHUNKS, run_id), run_id, "run_artifact")


async def _output(db: Database, chunks: list[Any], owner_id: int, artifact_kind: str) -> dict[str, Any]:
    artifacts = dict(await db.fetch(FIRST_ARTIFACTS, owner_id, artifact_kind))
    return {
        "chunks": [dict(row) for row in chunks],
        "has_more_chunks": len(chunks) == CHUNKS,
        "artifacts": artifacts,
        "has_more_artifacts": len(artifacts) == ARTIFACTS,
    }

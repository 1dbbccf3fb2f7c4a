"""Read what handlers emit and the artifacts that they store."""

from collections.abc import AsyncIterator
from typing import Any

import msgspec

from queuety_async.errors import DatabaseUnavailable, NotFound
from queuety_async.store.database import Database
from queuety_async.store.waiters import Stirrings, stirred
from queuety_async.values import codec
from queuety_async.values.units import whole

PAGE = 500
# One statement sees both, so a stream that has ended has no chunk still to come.
READ = f"""
SELECT ended.is_over, c.id, c.run_id, c.step_name, c.index, c.attempt, c.data, c.job_id
FROM (SELECT ({{over}}) AS is_over) AS ended LEFT JOIN LATERAL (
    SELECT * FROM queuety.chunks WHERE {{where}} AND id > $2 ORDER BY id LIMIT {PAGE}
) AS c ON true
"""
RUN_IS_OVER = "SELECT finished_at IS NOT NULL FROM queuety.runs WHERE id = $1"
READ_RUN = READ.format(over=RUN_IS_OVER, where="run_id = $1")
READ_ROOT = READ.format(over=RUN_IS_OVER, where="stream_id = $1")
READ_SUBTREE = READ.format(
    over=RUN_IS_OVER,
    where="""stream_id = (SELECT root_id FROM queuety.runs WHERE id = $1) AND run_id IN (
        WITH RECURSIVE below AS (
            SELECT $1::bigint AS id
            UNION ALL SELECT r.id FROM queuety.runs AS r JOIN below ON r.parent_id = below.id
        ) SELECT id FROM below)""",
)
JOB_IS_OVER = "SELECT status IN ('completed', 'buried', 'cancelled') FROM queuety.job_status WHERE id = $1"
READ_JOB = READ.format(over=JOB_IS_OVER, where="stream_id = -$1::bigint")
READ_ARTIFACTS = "SELECT name, value FROM queuety.attachments WHERE owner_id = $1 AND kind = $2 ORDER BY name"


class Chunk(msgspec.Struct, frozen=True):
    """One `emit()`. Resume after it by passing its `id` as `after=`. A retry emits under a new `attempt`."""

    id: int
    workflow_id: int | None
    step: str | None
    index: int | None
    attempt: int
    data: Any
    job_id: int


async def read_stream(
    db: Database, sql: str, id: int, after: int | None, **watched: int
) -> AsyncIterator[Chunk]:
    last = whole(after or 0, "after", minimum=0)
    with db.session.part(Stirrings).watch(**watched) as news:
        while True:
            news.clear()
            session = db.session
            try:
                rows = await session.fetch(sql, id, last)
            except DatabaseUnavailable:
                await stirred(news)
                continue
            is_over = rows[0]["is_over"]
            if is_over is None:
                raise NotFound(f"Nothing with the id {id} is there to stream. It may have been purged.")
            for _, chunk_id, run_id, step, index, attempt, data, job_id in rows:
                if chunk_id is not None:
                    last = chunk_id
                    yield Chunk(chunk_id, run_id, step, index, attempt, codec.decode(data), job_id)
            if len(rows) < PAGE:
                if is_over:
                    return
                await stirred(news)


async def read_artifacts(db: Database, kind: str, owner_id: int) -> dict[str, Any]:
    return {name: codec.decode(value) for name, value in await db.fetch(READ_ARTIFACTS, owner_id, kind)}

"""The beginnings of users' values. One may be 64 MiB, which no page should fetch, parse or show."""

from typing import Any

from queuety_async.store.database import Database

TIMELINE = 100


def _excerpt(column: str, longest: int = 20_000) -> str:
    text = f"{column}::text"
    return (
        f"CASE WHEN octet_length({text}) > {longest} AND substr({text}, {longest + 1}, 1) <> '' "
        f"THEN substr({text}, 1, {longest}) || '… (cut short)' ELSE {text} END AS {column}"
    )


JOB = f"""
SELECT {_excerpt("payload")}, {_excerpt("progress")}, {_excerpt("result")}
FROM queuety.job_status WHERE id = $1
"""
STATE = f"SELECT {_excerpt('state')} FROM queuety.run_status WHERE id = $1"
EVENTS = f"""
SELECT position, transition, kind, step_name, at, detail, {_excerpt("output", 2000)} FROM (
    SELECT * FROM queuety.workflow_events WHERE workflow_id = $1 ORDER BY position DESC LIMIT {TIMELINE}
) AS latest ORDER BY position
"""
VISITS = """
SELECT step_name, count(*) FROM queuety.workflow_events WHERE workflow_id = $1 AND transition IS NOT NULL
GROUP BY step_name
"""


async def job_values(db: Database, job_id: int) -> dict[str, str | None]:
    """Empty if there is no such job."""
    return next((dict(row) for row in await db.fetch(JOB, job_id)), {})


async def run_values(db: Database, run_id: int) -> dict[str, Any]:
    return {
        "state": next((state for (state,) in await db.fetch(STATE, run_id)), None),
        "events": [dict(row) for row in await db.fetch(EVENTS, run_id)],
        "visits": dict(await db.fetch(VISITS, run_id)),
    }

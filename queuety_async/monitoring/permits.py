"""The permits that are held or waited for. They are stored as jobs, but no reading shows them as jobs."""

from datetime import datetime
from typing import Literal

import msgspec

from queuety_async.jobs.options import PERMIT_HANDLER
from queuety_async.monitoring.readings import Count

MOST_LISTED = 100

# OFFSET 0 keeps the reason from being worked out for permits that are not listed.
PERMITS = f"""
WITH matching AS (
    SELECT j.id, j.status = 'processing' AS is_held, j.queue, j.account, j.uses_groups, j.uses_units,
        j.payload::jsonb AS charge, coalesce(j.started_at, j.created_at) AS since
    FROM queuety.jobs AS j
    WHERE j.id = ANY (ARRAY(
            SELECT id FROM queuety.active_jobs WHERE handler = '{PERMIT_HANDLER}'
            UNION ALL SELECT id FROM queuety.waiting_permits))
        AND queuety.has_text(lower($1), VARIADIC j.uses_groups || j.account)
), listed AS (
    (SELECT * FROM matching WHERE NOT is_held ORDER BY since, id LIMIT {MOST_LISTED})
    UNION ALL (SELECT * FROM matching WHERE is_held ORDER BY since, id LIMIT {MOST_LISTED})
)
SELECT (SELECT count(*) FROM matching WHERE is_held) AS held,
    (SELECT json_build_object('value', count(*), 'is_capped', (
        SELECT count(*) >= 10000 FROM queuety.waiting_permits)) FROM matching WHERE NOT is_held) AS waiting,
    (SELECT coalesce(json_agg(permit ORDER BY status = 'held', since, id), '[]') FROM (
        SELECT p.id, p.account, p.since, w.host, w.pid, why.detail AS why_it_waits, why.scope,
            CASE WHEN w.id IN (SELECT id FROM queuety.dead_workers) THEN 'lost'
                WHEN p.is_held THEN 'held' ELSE 'waiting' END AS status,
            (SELECT coalesce(json_object_agg(name, units), '{{}}')
                FROM unnest(p.uses_groups, p.uses_units) AS used (name, units)) AS uses,
            p.charge -> 'amount' AS spend, p.charge -> 'job_id' AS job_id,
            coalesce(p.charge -> 'labels', '{{}}') AS labels
        FROM listed AS p JOIN queuety.workers AS w ON w.holds_permits AND w.queues[1] = p.queue
        LEFT JOIN LATERAL (SELECT * FROM queuety.waiting_jobs WHERE id = p.id OFFSET 0) AS why ON true
    ) AS permit) AS oldest
"""
COUNT_HELD = f"SELECT count(*) FROM queuety.active_jobs WHERE handler = '{PERMIT_HANDLER}'"


class PermitStatus(msgspec.Struct, frozen=True):
    """One permit. It is `lost` once its process has died, until a live process frees it."""

    id: int
    status: Literal["waiting", "held", "lost"]
    uses: dict[str, int]
    account: str | None
    spend: int | None
    labels: dict[str, str]
    job_id: int | None
    """The job that took it. That is known only for a permit with a spend."""
    host: str
    pid: int
    since: datetime
    why_it_waits: str | None
    scope: str | None
    """What refuses it, as in the view `waiting_jobs`."""


class Permits(msgspec.Struct, frozen=True):
    """`oldest` has those that have waited longest, and then those that have been held longest."""

    held: int
    waiting: Count
    oldest: list[PermitStatus]

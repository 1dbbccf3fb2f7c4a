"""The `ordered_by` keys that a buried job holds, so that nothing behind it can run."""

from datetime import datetime

import msgspec

from queuety_async.monitoring.readings import Count

MOST_BURIED = 50_000
MOST_KEYS = 100
MOST_BEHIND = 1_000

BLOCKED_KEYS = f"""
SELECT queuety.ordered_by(order_key) AS key, id AS job_id, handler AS name, left(error, 500) AS error,
    finished_at AS since,
    json_build_object('value', least(jobs, {MOST_BEHIND}), 'is_capped', jobs > {MOST_BEHIND}) AS behind
FROM (
    SELECT * FROM (
        SELECT id, handler, error, finished_at, order_key FROM queuety.finished_jobs
        WHERE status = 'buried' ORDER BY id DESC LIMIT {MOST_BURIED}
    ) AS buried
    WHERE order_key IS NOT NULL AND queuety.has_text(lower($1), queuety.ordered_by(order_key), handler)
    ORDER BY id DESC LIMIT {MOST_KEYS}
) AS holder, LATERAL (
    SELECT count(*) AS jobs FROM (
        SELECT FROM queuety.jobs WHERE order_key = holder.order_key AND status IN ('in_line', 'unfilled')
        LIMIT {MOST_BEHIND + 1}
    ) AS in_line
) AS counted
ORDER BY jobs DESC, id
"""


class BlockedKey(msgspec.Struct, frozen=True):
    """A key, the buried job that holds it, and how many jobs are behind that."""

    key: str
    job_id: int
    name: str
    error: str | None
    since: datetime
    behind: Count

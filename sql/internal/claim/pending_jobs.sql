-- The claim index, by the names of its two columns.
CREATE VIEW queuety.pending_jobs AS
SELECT queuety.lane_key(queue, priority, concurrency_group, handler, concurrency_limit, is_suspect) COLLATE "C" AS lane,
    coalesce(place, id) AS place, ctid AS tid, id, queue, priority, concurrency_group, handler, concurrency_limit,
    is_suspect, cost_units, rate_units, greatest(created_at, run_at) AS due_at
FROM queuety.jobs WHERE status = 'pending';

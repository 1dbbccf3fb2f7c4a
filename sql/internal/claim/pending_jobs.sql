-- Each job with its lane, and its place in line.
CREATE VIEW queuety.job_lanes AS
SELECT
    queuety.lane_key(
        queue, priority, concurrency_group, uses_groups, handler, concurrency_limit, is_suspect, declined_by, skips_reservations,
        batch_key
    ) COLLATE "C" AS lane,
    coalesce(place, id) AS place, place AS new_place, ctid AS tid, id, queue, priority, handler, concurrency_group,
    concurrency_limit, uses_groups, uses_units, is_suspect, declined_by, skips_reservations, batch_key,
    cost_units, rate_units, greatest(created_at, run_at) AS due_at,
    -- octet_length reads only a stored value's header. The branches of a fan-out share one copy of the state,
    -- and a job that a durable function calls never reads it.
    octet_length(payload) + CASE WHEN run_id IS NULL OR index IS NOT NULL OR role = 'call' THEN 0 ELSE coalesce((
        SELECT octet_length(coalesce(state, initial_state)) FROM queuety.runs WHERE runs.id = jobs.run_id), 0) END AS bytes, status
FROM queuety.jobs;

-- The claim's index, by the names of its two columns.
CREATE VIEW queuety.pending_jobs AS SELECT * FROM queuety.job_lanes WHERE status = 'pending';

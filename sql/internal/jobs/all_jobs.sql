-- The unfinished and the finished jobs together, each with the status that users see. job_status adds the rest.
CREATE VIEW queuety.all_jobs AS
SELECT id, handler,
    -- The commonest status of a backlog comes first, which spares a long search the other tests.
    CASE WHEN stop_reason IS NOT NULL THEN 'cancelled' WHEN status = 'pending' THEN status
        WHEN status IN ('scheduled', 'in_line') AND (after_id IS NOT NULL OR run_at > (SELECT queuety.stable_now())) OR status = 'blocked' THEN 'scheduled'
        WHEN status = 'processing' THEN status ELSE 'pending' END AS status,
    queue, priority, concurrency_group, concurrency_limit, cost_units, rate_units,
    least(attempts, max_attempts) AS attempts, max_attempts, coalesce(stop_reason, error) AS error, traceback, run_id,
    step_name, index, after_id, worker_id, created_at, run_at, started_at, NULL::timestamptz AS finished_at, payload,
    NULL::text AS result, account, tags, parent_run_id, uses_groups, uses_units, order_key,
    CASE WHEN status = 'processing' THEN batch_id END AS batch_id, false AS is_finished,
    stop_reason IS NOT NULL AS is_stopping
FROM queuety.jobs
UNION ALL
SELECT id, handler, status, queue, priority, concurrency_group, concurrency_limit, cost_units, rate_units, attempts,
    max_attempts, error, traceback, run_id, step_name, index, after_id, NULL::bigint, created_at, NULL::timestamptz,
    started_at, finished_at, payload, result, account, tags, parent_run_id, uses_groups, uses_units, order_key, NULL::bigint, true,
    false
FROM queuety.finished_jobs;

-- The jobs that are no part of a run, for the filters of an action on many. Those may read a whole backlog, and
-- this is several times faster for that than job_status: no column needs a subquery, so there is nothing to compile.
CREATE VIEW queuety.plain_jobs AS
SELECT id, handler AS name, status, queue, concurrency_group, uses_groups, account, tags,
    queuety.ordered_by(order_key) AS ordered_by, finished_at, is_stopping
FROM queuety.all_jobs WHERE run_id IS NULL;

CREATE OR REPLACE VIEW queuety.job_status AS
SELECT id, handler AS name, status, queue, (queuety.priorities())[priority] AS priority, concurrency_group,
    concurrency_limit, cost_units, rate_units, attempts, max_attempts, error, traceback, run_id AS workflow_id,
    step_name, index, after_id, worker_id, created_at, run_at, started_at, finished_at,
    (SELECT coalesce(sum(amount), 0)::bigint FROM queuety.charges WHERE job_id = j.id) AS spend,
    (SELECT value::json FROM queuety.attachments WHERE owner_id = j.id AND kind = 'progress') AS progress,
    payload::json AS payload, result::json AS result
FROM (
    SELECT id, handler,
        CASE WHEN stop_reason IS NOT NULL THEN 'cancelled'
            WHEN status = 'blocked' OR status = 'scheduled' AND (after_id IS NOT NULL OR run_at > (SELECT queuety.stable_now())) THEN 'scheduled'
            WHEN status = 'processing' THEN status ELSE 'pending' END AS status,
        queue, priority, concurrency_group, concurrency_limit, cost_units, rate_units,
        least(attempts, max_attempts) AS attempts, max_attempts, coalesce(stop_reason, error) AS error, traceback, run_id,
        step_name, index, after_id, worker_id, created_at, run_at, started_at, NULL::timestamptz AS finished_at, payload,
        NULL::text AS result, false AS is_finished
    FROM queuety.jobs
    UNION ALL
    SELECT id, handler, status, queue, priority, concurrency_group, concurrency_limit, cost_units, rate_units, attempts,
        max_attempts, error, traceback, run_id, step_name, index, after_id, NULL::bigint, created_at, NULL::timestamptz,
        started_at, finished_at, payload, result, true
    FROM queuety.finished_jobs
) AS j
-- Always true. It lets the planner leave the unfinished jobs out of a list of completed or buried ones.
WHERE is_finished OR status NOT IN ('completed', 'buried');

CREATE OR REPLACE VIEW queuety.queue_status AS
WITH counts AS (
    SELECT queue, 'pending' AS status, jobs, is_capped, false AS caps_all, since FROM queuety.survey_lanes()
    UNION ALL
    SELECT queue, CASE WHEN kind IN ('scheduled', 'backoff', 'debounce', 'blocked') THEN 'scheduled' WHEN kind = 'buried' THEN kind ELSE 'pending' END,
        jobs, is_capped, is_capped, since
    FROM queuety.survey_parked()
), names AS (
    SELECT queue AS name FROM counts
    UNION SELECT queue FROM queuety.active_jobs WHERE NOT queuety.is_permit_queue(queue)
    UNION SELECT options ->> 'queue' FROM queuety.handlers
    UNION SELECT substr(scope, 7) FROM queuety.limits WHERE NOT is_pattern AND starts_with(scope, 'queue:')
), sums AS (
    SELECT queue, sum(jobs) FILTER (WHERE status = 'pending') AS pending,
        sum(jobs) FILTER (WHERE status = 'scheduled') AS scheduled, sum(jobs) FILTER (WHERE status = 'buried') AS buried,
        min(since) FILTER (WHERE status = 'pending') AS since, array_agg(status) FILTER (WHERE is_capped) AS capped
    FROM counts GROUP BY queue
)
SELECT substr(s.key, 7) AS queue, coalesce(c.pending, 0)::bigint AS pending, coalesce(c.scheduled, 0)::bigint AS scheduled,
    s.active_jobs AS processing, coalesce(c.buried, 0)::bigint AS buried,
    ARRAY(SELECT unnest(c.capped) UNION SELECT status FROM counts WHERE caps_all ORDER BY 1) AS capped,
    c.since AS pending_since, s.active_units, s.budget, s.paused_until IS NOT NULL AS is_paused,
    (SELECT count(*) FROM queuety.workers AS w
        WHERE w.status = 'working' AND NOT w.holds_permits AND w.lease_until > queuety.stable_now()
            AND (w.queues IS NULL OR substr(s.key, 7) = ANY (w.queues))) AS workers
FROM queuety.survey_scopes(ARRAY(SELECT 'queue:' || name FROM names WHERE name IS NOT NULL)) AS s
LEFT JOIN sums AS c ON 'queue:' || c.queue = s.key;

COMMENT ON VIEW queuety.queue_status IS 'One row for each queue that has unfinished or buried jobs, a handler or a limit of its own.';
COMMENT ON COLUMN queuety.queue_status.queue IS 'The queue''s name.';
COMMENT ON COLUMN queuety.queue_status.pending IS 'Jobs that are due and have not started.';
COMMENT ON COLUMN queuety.queue_status.scheduled IS 'Jobs that are not due, or wait for another job.';
COMMENT ON COLUMN queuety.queue_status.processing IS 'Jobs that hold a worker''s slot, also cancelled ones that have yet to stop.';
COMMENT ON COLUMN queuety.queue_status.buried IS 'Jobs that are out of attempts.';
COMMENT ON COLUMN queuety.queue_status.capped IS 'Which of pending, scheduled and buried may be too low, because counting stopped at a cap of about 10,000, or less with many queues. job_status gives exact counts.';
COMMENT ON COLUMN queuety.queue_status.pending_since IS 'The earliest time since which a job at the head of a line has been due.';
COMMENT ON COLUMN queuety.queue_status.active_units IS 'The cost of its running jobs.';
COMMENT ON COLUMN queuety.queue_status.budget IS 'Its cost budget.';
COMMENT ON COLUMN queuety.queue_status.is_paused IS 'Whether it is paused.';
COMMENT ON COLUMN queuety.queue_status.workers IS 'The live workers that serve it and are not draining.';

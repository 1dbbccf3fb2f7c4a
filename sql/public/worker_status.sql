CREATE OR REPLACE VIEW queuety.worker_status AS
SELECT w.id, w.host, w.pid, w.status, w.queues, w.handlers, w.concurrency, a.running, a.active_units, a.job_ids,
    w.memory_bytes, w.deferrals, w.started_at, w.lease_until - w.lease AS seen_at, w.lease_until,
    w.problems, w.limitations
FROM queuety.workers AS w, LATERAL (
    SELECT count(*) FILTER (WHERE holds_units) AS running,
        coalesce(sum(cost_units) FILTER (WHERE holds_units), 0) AS active_units, coalesce(array_agg(id ORDER BY id), '{}') AS job_ids
    FROM queuety.active_jobs WHERE worker_id = w.id
) AS a
WHERE w.status <> 'stopped' AND NOT w.holds_permits AND w.lease_until > queuety.stable_now();

COMMENT ON VIEW queuety.worker_status IS 'One row for each live worker.';
COMMENT ON COLUMN queuety.worker_status.id IS 'The worker''s id. A restarted process has a new one.';
COMMENT ON COLUMN queuety.worker_status.host IS 'The name of its host.';
COMMENT ON COLUMN queuety.worker_status.pid IS 'Its process id.';
COMMENT ON COLUMN queuety.worker_status.status IS 'working or draining.';
COMMENT ON COLUMN queuety.worker_status.queues IS 'The queues that it serves, in order; NULL for all.';
COMMENT ON COLUMN queuety.worker_status.handlers IS 'The names of the handlers that it has.';
COMMENT ON COLUMN queuety.worker_status.concurrency IS 'The jobs that it may run at once.';
COMMENT ON COLUMN queuety.worker_status.running IS 'The jobs that it runs. A batch counts as one.';
COMMENT ON COLUMN queuety.worker_status.active_units IS 'The cost of those jobs.';
COMMENT ON COLUMN queuety.worker_status.job_ids IS 'The ids of those jobs.';
COMMENT ON COLUMN queuety.worker_status.memory_bytes IS 'Its resident memory, as last reported.';
COMMENT ON COLUMN queuety.worker_status.deferrals IS 'The handlers that it can''t start now, each with a reason and a sentence.';
COMMENT ON COLUMN queuety.worker_status.started_at IS 'When it started.';
COMMENT ON COLUMN queuety.worker_status.seen_at IS 'When it last renewed its lease.';
COMMENT ON COLUMN queuety.worker_status.lease_until IS 'When it counts as dead unless it renews.';
COMMENT ON COLUMN queuety.worker_status.problems IS 'What it keeps failing at, such as claiming jobs, each with the cause. Empty while it is healthy.';
COMMENT ON COLUMN queuety.worker_status.limitations IS 'What it can''t do here and works without, each with the cause.';

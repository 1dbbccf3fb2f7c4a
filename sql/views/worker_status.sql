CREATE OR REPLACE VIEW queuety.worker_status AS
SELECT w.id, w.host, w.pid, w.status, w.queues, w.handlers, w.concurrency, a.running, a.active_units, a.job_ids,
    w.memory_bytes, w.deferrals, w.started_at, w.lease_until - w.lease AS seen_at, w.lease_until
FROM queuety.workers AS w, LATERAL (
    SELECT count(*) AS running, coalesce(sum(cost_units), 0) AS active_units, coalesce(array_agg(id ORDER BY id), '{}') AS job_ids
    FROM queuety.active_jobs WHERE worker_id = w.id
) AS a
WHERE w.status <> 'stopped' AND w.lease_until > queuety.stable_now();

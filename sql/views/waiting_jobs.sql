CREATE OR REPLACE VIEW queuety.waiting_jobs AS
SELECT j.id, j.handler AS name, j.queue, (queuety.priorities())[j.priority] AS priority, j.concurrency_group,
    j.cost_units, j.rate_units, j.run_id AS workflow_id, j.created_at, why.*
FROM queuety.jobs AS j, LATERAL queuety.explain_job(j.id) AS why
WHERE j.status <> 'processing';

-- The processing jobs. Each worker's floor skips the dead index entries of its earlier claims.
CREATE VIEW queuety.active_jobs AS
SELECT w.id AS worker_id, j.*
FROM queuety.workers AS w, LATERAL (
    SELECT id, claim, handler, queue, concurrency_group, cost_units, attempts, max_attempts, is_suspect, started_at, run_id,
        concurrency_limit
    FROM queuety.jobs WHERE status = 'processing' AND worker_id = w.id AND claim >= w.claim_floor OFFSET 0
) AS j;

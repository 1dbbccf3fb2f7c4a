-- The processing jobs. Starting at each worker's oldest claim skips the dead index entries of its earlier ones.
-- Budgets are summed from this view, so `oldest_claim` must never pass the token of a job that the worker holds.
-- OFFSET 0 keeps the subquery apart, so that it is one index scan for each worker.
CREATE VIEW queuety.active_jobs AS
SELECT w.id AS worker_id, j.*
FROM queuety.workers AS w, LATERAL (
    SELECT id, claim, handler, queue, concurrency_group, cost_units, attempts, max_attempts, is_suspect, started_at, run_id,
        concurrency_limit, uses_groups, uses_units,
        coalesce(batch_id = id, true) AS holds_units    -- Of a batch, only the first item does.
    FROM queuety.jobs WHERE status = 'processing' AND worker_id = w.id AND claim >= w.oldest_claim OFFSET 0
) AS j;

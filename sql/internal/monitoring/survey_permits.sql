-- Each process's permits wait in a queue of its own, which is no queue to an operator.
CREATE FUNCTION queuety.is_permit_queue(queue text)
RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT starts_with(queue, '(permits ')
$$;

CREATE FUNCTION queuety.shown_queue(queue text)
RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN queuety.is_permit_queue(queue) THEN '(permits)' ELSE queue END
$$;

-- The first 10,000 permits that wait. The bounds enclose the lanes of every permit queue.
CREATE VIEW queuety.waiting_permits AS
(SELECT id, priority, uses_groups, due_at AS since FROM queuety.pending_jobs
WHERE lane >= '(permits ' AND lane < '(permits!' ORDER BY lane, place LIMIT 10000)
UNION ALL
SELECT id, priority, uses_groups, created_at FROM (
    SELECT * FROM queuety.jobs WHERE status = 'oversized' ORDER BY run_at DESC, id DESC LIMIT 10000
) AS oversized WHERE queuety.is_permit_queue(queue);

-- The workers and the holders of permits that have died, and whose work nobody has taken back yet.
CREATE VIEW queuety.dead_workers AS
SELECT id, holds_permits FROM queuety.workers WHERE status = 'stopped' OR lease_until <= (SELECT queuety.stable_now());

-- Takes back the jobs of a worker that is gone, and removes it. A loss spends an attempt, unless the
-- worker had stopped on purpose. A job lost twice, or on its last attempt, is a suspect: suspects never
-- share a worker, so only the one that kills them all runs out of attempts.
CREATE OR REPLACE FUNCTION queuety.reap_worker(worker bigint)
RETURNS void LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    v_died boolean;
    v_job record;
BEGIN
    SELECT status <> 'stopped' INTO v_died FROM queuety.workers WHERE id = worker FOR UPDATE;
    FOR v_job IN
        SELECT id, claim, attempts < max_attempts OR is_suspect OR count(*) OVER () = 1 AS is_spent
        FROM queuety.active_jobs WHERE worker_id = worker ORDER BY id
    LOOP
        IF v_died THEN
            UPDATE queuety.jobs SET losses = coalesce(losses, 0) + 1, is_suspect = losses IS NOT NULL OR attempts >= max_attempts
            WHERE id = v_job.id;
        END IF;
        PERFORM queuety.requeue_job(v_job.id, v_job.claim, v_died AND v_job.is_spent, NULL,
            CASE WHEN v_died THEN 'its worker died, or lost its lease' END);
    END LOOP;
    DELETE FROM queuety.workers WHERE id = worker;
    UPDATE queuety.reservations SET expires_at = '-infinity' WHERE worker_id = worker AND NOT v_died;
    PERFORM queuety.notify_workers('j', '0'), queuety.notify_due(0);
END $$;

-- For a worker that lost its connection, and perhaps a reply with it: fences the exchange that may
-- still be on its way, and releases the jobs that the worker never heard of. NULL if it was reaped.
CREATE OR REPLACE FUNCTION queuety.resume_worker(worker bigint, known_claims bigint[])
RETURNS integer LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    v_connection integer;
BEGIN
    PERFORM FROM queuety.workers WHERE id = worker FOR UPDATE;
    UPDATE queuety.workers SET connection = connection + 1, backend_pid = pg_backend_pid() WHERE id = worker
    RETURNING connection INTO v_connection;
    PERFORM queuety.requeue_job(id, claim, false) FROM queuety.active_jobs
    WHERE worker_id = worker AND claim <> ALL (known_claims);
    RETURN v_connection;
END $$;

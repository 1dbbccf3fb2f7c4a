-- Marks a handler's transaction as this worker's, for reap_worker to find.
CREATE FUNCTION queuety.mark_transaction(worker bigint)
RETURNS void LANGUAGE sql AS $$
    SELECT pg_advisory_xact_lock_shared(hashtext('queuety.workers'), (worker % 2147483647)::integer)
$$;

-- Takes back the jobs of a worker that is gone, and removes it. A loss spends an attempt, unless the
-- worker had stopped on purpose. A job lost twice, or on its last attempt, is a suspect: suspects never
-- share a worker, so only the one that kills them all runs out of attempts. So a last attempt is spared
-- until its job has been set apart from all that were first lost with it.
CREATE FUNCTION queuety.reap_worker(worker bigint)
RETURNS void LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    v_died boolean;
    v_job record;
BEGIN
    SELECT status <> 'stopped' INTO v_died FROM queuety.workers WHERE id = worker FOR UPDATE;
    -- Its handlers' transactions can no longer commit. If it is frozen or cut off, they would keep the
    -- rows that they wrote from the next attempts.
    PERFORM pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE v_died AND locktype = 'advisory' AND datname = current_database() AND usename = current_user
        AND (classid, objid, objsubid) = (hashtext('queuety.workers')::oid, (worker % 2147483647)::oid, 2);
    FOR v_job IN
        SELECT id, claim, attempts < max_attempts OR count(*) OVER () = 1
            OR is_suspect AND (losses > 1 OR count(losses) OVER () = 1) AS is_spent
        FROM queuety.active_jobs AS a, LATERAL (SELECT losses FROM queuety.jobs WHERE id = a.id OFFSET 0) AS j
        WHERE worker_id = worker ORDER BY id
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
CREATE FUNCTION queuety.resume_worker(worker bigint, known_claims bigint[])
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

-- An exchange commits only after its reply is written, and a frozen or cut-off worker reads none. With
-- a reply larger than the socket's buffer it would hold its scopes, and its own row against the reaper,
-- for ever: no timeout of PostgreSQL's covers that. Ending it rolls it back, and its worker sends it again.
CREATE FUNCTION queuety.end_stalled_exchanges(seconds double precision)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_terminate_backend(stalled.pid) FROM (
        SELECT pid FROM pg_stat_activity
        WHERE datname = current_database() AND usename = current_user AND wait_event = 'ClientWrite'
            AND strpos(query, 'queuety.' || 'exchange_') > 0
            AND xact_start < clock_timestamp() - seconds * interval '1 second'
        OFFSET 0
    ) AS stalled
    WHERE EXISTS (SELECT FROM queuety.workers WHERE lease_until < queuety.now()) OR EXISTS (
        SELECT FROM pg_locks AS waiter WHERE NOT waiter.granted AND stalled.pid = ANY (pg_blocking_pids(waiter.pid)));
END $$;

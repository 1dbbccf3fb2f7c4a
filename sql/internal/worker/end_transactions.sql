-- Marks a handler's transaction as this worker's, for end_transactions_of to find.
CREATE FUNCTION queuety.mark_transaction(worker bigint)
RETURNS void LANGUAGE sql AS $$
    SELECT pg_advisory_xact_lock_shared(hashtext('queuety.workers'), (worker % 2147483647)::integer)
$$;

-- Ends the transactions that a dead worker's handlers have open. They can no longer commit, but if the worker
-- is frozen or cut off, they would keep the rows that they wrote from the next attempts.
CREATE FUNCTION queuety.end_transactions_of(worker bigint)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND datname = current_database() AND usename = current_user
        AND (classid, objid, objsubid) = (hashtext('queuety.workers')::oid, (worker % 2147483647)::oid, 2);
END $$;

-- An exchange commits only after its reply is written, and a frozen or cut-off worker reads none. With
-- a reply larger than the socket's buffer it would hold its scopes, and its own row against the reaper,
-- for ever: no timeout of PostgreSQL's covers that. Ending it rolls it back, and its worker sends it again.
CREATE FUNCTION queuety.end_stalled_exchanges(seconds double precision)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    -- OFFSET 0 keeps the subquery apart, so that the costly look at locks is made only if it finds a row.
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

-- Marks a handler's transaction as this worker's, for end_transactions_of to find.
CREATE FUNCTION queuety.mark_transaction(worker bigint)
RETURNS void LANGUAGE sql AS $$
    SELECT pg_advisory_xact_lock_shared(hashtext('queuety.workers'), (worker % 2147483647)::integer)
$$;

-- Ends a connection of this login role, if we may. A role without that right still works: see find_missing_rights.
--
-- A connection belongs to the role that logged in. If that role has switched to the schema's owner, the owner has no
-- rights over it, so this tries once more as the login role.
CREATE FUNCTION queuety.end_connection(pid integer)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_terminate_backend(pid);
EXCEPTION WHEN insufficient_privilege THEN
    PERFORM queuety.end_connection_as_login(pid);
END $$;

CREATE FUNCTION queuety.end_connection_as_login(pid integer)
RETURNS void LANGUAGE plpgsql SET role = none AS $$
BEGIN
    PERFORM pg_terminate_backend(pid);
EXCEPTION WHEN insufficient_privilege THEN
    NULL;
END $$;

-- What this role can't do about a frozen worker, and why.
CREATE FUNCTION queuety.find_missing_rights()
RETURNS TABLE (activity text, cause text) LANGUAGE sql STABLE AS $$
    SELECT 'Ending the transactions of a frozen worker',
        format('the role %I may not call pg_terminate_backend, so their locks stay until that process ends. '
            'Grant it EXECUTE on that function.', session_user)
    WHERE NOT has_function_privilege(session_user, 'pg_terminate_backend(integer, bigint)', 'EXECUTE')
    UNION ALL
    SELECT 'Finding a claim that a frozen worker never read',
        format('the role %I may not read pg_stat_activity, so the locks of such a claim stay until that process ends. '
            'Grant it SELECT on that view.', session_user)
    WHERE NOT has_table_privilege(session_user, 'pg_stat_activity', 'SELECT')
    UNION ALL
    SELECT 'Finding the locks of a frozen worker',
        format('the role %I may not read pg_locks, so they stay until that process ends. Grant it SELECT on that view.', current_user)
    WHERE NOT has_table_privilege('pg_locks', 'SELECT')
$$;

-- Ends the transactions that a dead worker's handlers have open. They can no longer commit, but if the worker
-- is frozen or cut off, they would keep the rows that they wrote from the next attempts.
CREATE FUNCTION queuety.end_transactions_of(worker bigint)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM queuety.end_connection(pid) FROM pg_locks
    WHERE locktype = 'advisory' AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
        AND (classid, objid, objsubid) = (hashtext('queuety.workers')::oid, (worker % 2147483647)::oid, 2);
EXCEPTION WHEN insufficient_privilege THEN
    NULL;  -- The role may not read pg_locks. Taking the jobs back matters more.
END $$;

-- The connections that have waited this long for their client to read the reply to an exchange. Only the login role
-- may see what its connections do.
CREATE FUNCTION queuety.find_stalled_exchanges(seconds double precision)
RETURNS integer[] LANGUAGE plpgsql SET role = none AS $$
BEGIN
    RETURN ARRAY(
        SELECT pid FROM pg_stat_activity
        WHERE datname = current_database() AND wait_event = 'ClientWrite'
            -- An installed function's name goes on with "_" and its checksum. The text is in two parts, so that
            -- installing puts in the schema's name and leaves the rest, which then matches every release.
            AND strpos(query, 'queuety.' || 'exchange_') > 0
            AND xact_start < clock_timestamp() - seconds * interval '1 second');
END $$;

-- An exchange commits only after its reply is written, and a frozen or cut-off worker reads none. With
-- a reply larger than the socket's buffer it would hold its scopes, and its own row against the reaper,
-- for ever: no timeout of PostgreSQL's covers that. Ending it rolls it back, and its worker sends it again.
CREATE FUNCTION queuety.end_stalled_exchanges(seconds double precision)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM queuety.end_connection(stalled.pid) FROM unnest(queuety.find_stalled_exchanges(seconds)) AS stalled (pid)
    WHERE EXISTS (SELECT FROM queuety.workers WHERE lease_until < queuety.now()) OR EXISTS (
        SELECT FROM pg_locks AS waiter WHERE NOT waiter.granted AND stalled.pid = ANY (pg_blocking_pids(waiter.pid)));
EXCEPTION WHEN insufficient_privilege THEN
    NULL;  -- See find_missing_rights.
END $$;

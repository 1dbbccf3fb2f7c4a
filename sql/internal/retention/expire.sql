-- What workers delete as time passes. Each function does one small batch, and worker/maintenance/retention.py
-- calls it until it is done. One that takes `last_seen` walks a table in the order of its ids, and returns the id
-- to go on from, or NULL at the end.

-- The rows that expire whatever the app's retention is. Returns whether more are left.
CREATE FUNCTION queuety.delete_expired_records()
RETURNS boolean LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := queuety.now();
    v_spans integer;
BEGIN
    IF NOT pg_try_advisory_xact_lock(hashtext('queuety.retention'), 0) THEN
        RETURN false;  -- Another worker is doing this.
    END IF;
    DELETE FROM queuety.rate_spans WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM queuety.rate_spans WHERE expires_at < (SELECT queuety.steady_now() - queuety.unchecked_time())
        LIMIT 5000 FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS v_spans = ROW_COUNT;
    DELETE FROM queuety.reservations WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM queuety.reservations WHERE expires_at < v_now - interval '1 minute' FOR UPDATE SKIP LOCKED));
    DELETE FROM queuety.handler_minutes WHERE minute < v_now - interval '7 days';
    DELETE FROM queuety.limits WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM queuety.limits
        WHERE paused_until < (SELECT v_now - queuety.unchecked_time())
            AND num_nonnulls(declared_budget, live_budget, declared_rates, live_rates) = 0
        FOR UPDATE SKIP LOCKED));
    RETURN v_spans = 5000;
END $$;

-- Completed plain jobs, but for those that another job still waits for. Returns whether more are left.
CREATE FUNCTION queuety.delete_completed_jobs(ended_before timestamptz)
RETURNS boolean LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    -- OFFSET 0 keeps the test an index lookup for each job, where the planner might read all waiting jobs.
    RETURN 2000 = queuety.delete_jobs(ARRAY(
        SELECT id FROM queuety.finished_jobs AS f
        WHERE status = 'completed' AND run_id IS NULL AND finished_at < ended_before
            AND NOT EXISTS (SELECT FROM queuety.jobs WHERE after_id = f.id OFFSET 0)
        ORDER BY finished_at LIMIT 2000 FOR UPDATE SKIP LOCKED));
END $$;

-- Plain jobs that were cancelled, or those that are buried. No index has the time of their end, so the walk
-- goes on until it reaches jobs that were not even created by then.
CREATE FUNCTION queuety.delete_unsuccessful_jobs(of_status text, ended_before timestamptz, last_seen bigint)
RETURNS bigint LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_expired bigint[];
    v_last bigint;
BEGIN
    SELECT array_agg(id) FILTER (WHERE run_id IS NULL AND finished_at < ended_before),
        CASE WHEN min(created_at) < ended_before THEN max(id) END
    INTO v_expired, v_last FROM (
        -- The second test of `status` is the condition of the partial index that this must use.
        SELECT id, run_id, created_at, finished_at FROM queuety.finished_jobs
        WHERE status = of_status AND status <> 'completed' AND id > last_seen ORDER BY id LIMIT 2000
    ) AS page;
    PERFORM queuety.delete_jobs(ARRAY(
        SELECT expired FROM unnest(v_expired) AS expired
        WHERE NOT EXISTS (SELECT FROM queuety.jobs AS j WHERE j.after_id = expired OFFSET 0)));
    RETURN v_last;
END $$;

-- The next 200 runs in the order of their ends, after the run that `after_time` and `last_seen` name. Returns those
-- that have expired, and the last one to go on from. A time that is NULL keeps that kind for good.
-- A cancelled run counts as a failure if a compensation or hook of its was buried, or it is the root of a failed run.
-- Full sorts are turned off, since with stale statistics each page would sort all the runs that are left.
CREATE FUNCTION queuety.find_expired_runs(
    ended_before timestamptz, failed_before timestamptz, after_time timestamptz, last_seen bigint,
    OUT expired bigint[], OUT last_time timestamptz, OUT last_id bigint
) LANGUAGE plpgsql STABLE SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
BEGIN
    SELECT array_agg(id) FILTER (WHERE finished_at < CASE WHEN is_failure THEN failed_before ELSE ended_before END),
        (array_agg(finished_at))[200], (array_agg(id))[200]
    INTO expired, last_time, last_id FROM (
        SELECT id, finished_at, status = 'failed' OR status = 'cancelled' AND (EXISTS (
            -- Appending '' hides `status` from the planner, which must use the index on the run.
            SELECT FROM queuety.finished_jobs AS f WHERE f.run_id = r.id AND f.role = 'undo' AND f.status || '' = 'buried' OFFSET 0
        ) OR EXISTS (SELECT FROM queuety.runs WHERE root_id = r.id AND status = 'failed' OFFSET 0)) AS is_failure
        FROM queuety.runs AS r
        WHERE finished_at >= after_time AND finished_at < greatest(ended_before, failed_before)
            AND (finished_at, id) > (after_time, last_seen)
        ORDER BY finished_at, id LIMIT 200
    ) AS page;
END $$;

-- Trees that no stored run counts against.
CREATE FUNCTION queuety.delete_unused_trees(last_seen bigint)
RETURNS bigint LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    v_ownerless bigint[];
    v_roots bigint[];
    v_last bigint;
BEGIN
    SELECT array_agg(id) FILTER (WHERE is_ownerless), array_agg(DISTINCT root_id) FILTER (WHERE is_ownerless), max(id)
    INTO v_ownerless, v_roots, v_last FROM (
        SELECT id, root_id, NOT EXISTS (SELECT FROM queuety.runs WHERE id = t.run_id OFFSET 0) AS is_ownerless
        FROM queuety.trees AS t WHERE id > last_seen ORDER BY id LIMIT 5000
    ) AS page;
    PERFORM queuety.delete_trees(ARRAY(
        SELECT unnest(v_ownerless) EXCEPT SELECT unnest(trees) FROM queuety.runs WHERE root_id = ANY (v_roots)));
    RETURN v_last;
END $$;

-- The idempotency keys of runs that are gone. It walks by key, not by id.
CREATE FUNCTION queuety.delete_old_keys(taken_before timestamptz, after_key text)
RETURNS text LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    v_keys text[] := ARRAY(
        SELECT idempotency_key FROM queuety.workflow_dispatch_keys WHERE idempotency_key > after_key ORDER BY 1 LIMIT 2000);
BEGIN
    DELETE FROM queuety.workflow_dispatch_keys AS k WHERE idempotency_key = ANY (v_keys) AND created_at < taken_before
        AND NOT EXISTS (SELECT FROM queuety.runs WHERE id = k.workflow_id OFFSET 0);
    RETURN v_keys[2000];
END $$;

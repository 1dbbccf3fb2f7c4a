-- What result() waits for: those of the jobs or runs that have ended, and, with no status, those that don't exist.
--
-- One reply carries about max_bytes of values. Each value after that is withheld, and its size is given instead, so that
-- the caller can ask for it again in a page that fits. octet_length() doesn't read a large value to learn its size.
--
-- A pooler may lead to a standby during a failover. What a standby lacks may still exist, so it reports nothing missing.
--
-- A plan that was made while the tables were small would read a whole backlog for each id. So sequential scans are off,
-- and OFFSET 0 keeps each subquery a lookup by index.
CREATE FUNCTION queuety.find_ended_jobs(ids bigint[], max_bytes bigint)
RETURNS TABLE (id bigint, status text, error text, value text, withheld_bytes integer) LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN QUERY SELECT e.id, e.status COLLATE "default", e.error,
        CASE WHEN e.bytes_before < max_bytes THEN e.result END,
        CASE WHEN e.bytes_before >= max_bytes THEN octet_length(e.result) END
    FROM (
        SELECT wanted.id, j.status, j.error, j.result,
            sum(octet_length(j.result)) OVER (ROWS UNBOUNDED PRECEDING) - octet_length(j.result) AS bytes_before
        FROM unnest(ids) AS wanted (id)
        LEFT JOIN LATERAL (
            SELECT s.status, s.error,
                CASE WHEN s.status = 'completed' THEN (SELECT f.result FROM queuety.finished_jobs AS f WHERE f.id = s.id) END AS result
            FROM queuety.job_status AS s WHERE s.id = wanted.id OFFSET 0
        ) AS j ON true
        WHERE j.status IN ('completed', 'buried', 'cancelled') OR j.status IS NULL AND NOT pg_is_in_recovery()
    ) AS e;
END $$;

CREATE FUNCTION queuety.find_ended_runs(ids bigint[], max_bytes bigint)
RETURNS TABLE (id bigint, status text, error text, value text, withheld_bytes integer) LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN QUERY SELECT e.id, e.status COLLATE "default", e.error,
        CASE WHEN e.bytes_before < max_bytes THEN e.state END,
        CASE WHEN e.bytes_before >= max_bytes THEN octet_length(e.state) END
    FROM (
        SELECT wanted.id, r.status, r.error, r.state,
            sum(octet_length(r.state)) OVER (ROWS UNBOUNDED PRECEDING) - octet_length(r.state) AS bytes_before
        FROM unnest(ids) AS wanted (id)
        LEFT JOIN LATERAL (
            SELECT s.status, s.error, s.finished_at,
                CASE WHEN s.status = 'completed' THEN queuety.result_of(s) END AS state
            FROM queuety.runs AS s WHERE s.id = wanted.id OFFSET 0
        ) AS r ON true
        WHERE r.finished_at IS NOT NULL OR r.status IS NULL AND NOT pg_is_in_recovery()
    ) AS e;
END $$;

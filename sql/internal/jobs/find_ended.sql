-- What result() waits for: those of the jobs or runs that have ended, and with no status those that don't
-- exist. A plan that was made while the tables were small would read a whole backlog for each id.
CREATE FUNCTION queuety.find_ended_jobs(ids bigint[])
RETURNS TABLE (id bigint, status text, error text, result text) LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN QUERY SELECT wanted.id, j.status COLLATE "default", j.error, j.result::text
    FROM unnest(ids) AS wanted (id)
    LEFT JOIN LATERAL (
        SELECT s.status, s.error, s.result FROM queuety.job_status AS s WHERE s.id = wanted.id OFFSET 0
    ) AS j ON true
    WHERE j.status IS NULL OR j.status IN ('completed', 'buried', 'cancelled');
END $$;

CREATE FUNCTION queuety.find_ended_runs(ids bigint[])
RETURNS TABLE (id bigint, status text, error text, state text) LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN QUERY SELECT wanted.id, r.status COLLATE "default", r.error,
        CASE WHEN r.status = 'completed' THEN coalesce(r.state, r.initial_state) END
    FROM unnest(ids) AS wanted (id)
    LEFT JOIN LATERAL (SELECT * FROM queuety.runs WHERE runs.id = wanted.id OFFSET 0) AS r ON true
    WHERE r.id IS NULL OR r.finished_at IS NOT NULL;
END $$;

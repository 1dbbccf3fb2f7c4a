-- A run, with the unfinished runs below it and those that they wait for. It stops at a thousand.
CREATE FUNCTION queuety.find_runs_behind(run bigint)
RETURNS bigint[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        WITH RECURSIVE behind (id) AS (
            SELECT run
            UNION
            SELECT next.id FROM behind, LATERAL (
                (SELECT id FROM queuety.runs WHERE parent_id = behind.id AND finished_at IS NULL LIMIT 1000)
                UNION ALL
                (SELECT run_id FROM queuety.waits WHERE waiter_id = behind.id AND status <> 'told' LIMIT 1000)
            ) AS next
        )
        SELECT id FROM behind LIMIT 1000);
END $$;

-- The unfinished jobs of these runs, and the plain jobs that their handlers have dispatched.
CREATE FUNCTION queuety.jobs_of_runs(runs bigint[])
RETURNS TABLE (id bigint, status text) LANGUAGE sql STABLE AS $$
    SELECT j.* FROM unnest(runs) AS run, LATERAL (
        SELECT id, status FROM queuety.jobs WHERE run_id = run
        UNION ALL
        SELECT id, status FROM queuety.jobs WHERE parent_run_id = run
    ) AS j
$$;

-- These jobs, with those that must end before they can start.
CREATE FUNCTION queuety.with_jobs_before(ids bigint[])
RETURNS bigint[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        WITH RECURSIVE chain (id) AS (
            SELECT unnest(ids)
            UNION
            SELECT j.after_id FROM chain JOIN queuety.jobs AS j USING (id) WHERE j.after_id IS NOT NULL
        )
        SELECT id FROM chain);
END $$;

-- Narrows a claim to the jobs that its worker's handlers await, which may take the slots that those handlers lend.
-- It gives the lanes of those that lie within `ranges`, each from the first such job on, and the jobs' places in order.
CREATE FUNCTION queuety.find_awaited_jobs(
    job_ids bigint[], run_ids bigint[], most_per_run integer, INOUT ranges queuety.lane_range[], OUT places bigint[]
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_ids bigint[] := queuety.with_jobs_before(job_ids) || ARRAY(
        SELECT j.id FROM unnest(run_ids) AS run, LATERAL (
            SELECT id FROM queuety.jobs_of_runs(queuety.find_runs_behind(run)) WHERE status || '' = 'pending' LIMIT most_per_run
        ) AS j);
BEGIN
    WITH awaited AS MATERIALIZED (
        SELECT lane, place FROM queuety.job_lanes WHERE id = ANY (v_ids) AND status || '' = 'pending'
            AND EXISTS (SELECT FROM unnest(ranges) WHERE lane >= first_key AND lane < end_key)
    )
    SELECT ARRAY(SELECT ROW(lane, lane || E'\x01', min(place))::queuety.lane_range FROM awaited GROUP BY lane ORDER BY min(place)),
        ARRAY(SELECT place FROM awaited ORDER BY place)
    INTO ranges, places;
END $$;

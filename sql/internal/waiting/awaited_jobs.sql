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

-- The jobs that must end before this one can start: the one that it is `after`, and the one that holds its order key.
CREATE FUNCTION queuety.jobs_before(id bigint, status text, after_id bigint, order_key text)
RETURNS bigint[] LANGUAGE sql STABLE AS $$
    SELECT array_remove(ARRAY[after_id, CASE WHEN status = 'in_line' THEN (
        SELECT nullif(job_id, id) FROM queuety.order_keys WHERE key = order_key) END], NULL)
$$;

-- These jobs, with those that must end before they can start.
CREATE FUNCTION queuety.with_jobs_before(ids bigint[])
RETURNS bigint[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        WITH RECURSIVE chain (id) AS (
            SELECT unnest(ids)
            UNION
            SELECT unnest(queuety.jobs_before(id, status, after_id, order_key)) FROM chain JOIN queuety.jobs USING (id)
        )
        SELECT id FROM chain);
END $$;

-- Narrows a claim to the jobs that its worker's handlers await, which may take the slots that those handlers lend.
-- It gives the lanes of those that lie within `ranges`, each from the first such job on, and the jobs' places in order.
-- Appending '' hides the status from the planner, so that it finds the rows by id or by run and not by another index.
CREATE FUNCTION queuety.find_awaited_jobs(
    job_ids bigint[], run_ids bigint[], most_per_run integer, INOUT ranges queuety.lane_range[], OUT places bigint[]
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_ids bigint[] := queuety.with_jobs_before(job_ids || ARRAY(
        SELECT j.id FROM unnest(run_ids) AS run, LATERAL (
            SELECT queuety.find_runs_behind(run) AS runs OFFSET 0   -- Without it, they would be found twice.
        ) AS behind, LATERAL (
            (SELECT id FROM queuety.jobs_of_runs(runs) WHERE status || '' = 'pending' LIMIT most_per_run)
            UNION ALL
            (SELECT id FROM queuety.jobs_of_runs(runs) WHERE status || '' = 'in_line' LIMIT 1000)
        ) AS j));
BEGIN
    WITH awaited AS MATERIALIZED (
        SELECT lane, place FROM queuety.job_lanes WHERE id = ANY (v_ids) AND status || '' = 'pending'
            AND EXISTS (SELECT FROM unnest(ranges) WHERE lane >= first_key AND lane < end_key)
    )
    SELECT ARRAY(SELECT ROW(lane, lane || E'\x01', min(place))::queuety.lane_range FROM awaited GROUP BY lane ORDER BY min(place)),
        ARRAY(SELECT place FROM awaited ORDER BY place)
    INTO ranges, places;
END $$;

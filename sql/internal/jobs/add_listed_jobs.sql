-- add_jobs for callers that have their jobs as a JSON list. It wakes no worker for jobs that are due.
CREATE FUNCTION queuety.add_jobs(specs jsonb, jobs jsonb, run_ids bigint[] DEFAULT NULL)
RETURNS bigint[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        SELECT queuety.add_jobs(specs, array_agg(job ->> 1), array_agg((job ->> 0)::integer), array_agg(run_id),
            array_agg((job ->> 3)::integer), array_agg((job ->> 4)::integer), notifies => false)
        FROM jsonb_array_elements(jobs) AS job, LATERAL (SELECT run_ids[(job ->> 2)::integer] AS run_id) AS run
        WHERE run_id IS DISTINCT FROM 0);
END $$;

-- Brings buried or cancelled jobs back with all their attempts, and returns how many. One whose
-- unique key another unfinished job now holds stays as it is.
-- Appending '' hides the status from the planner, which might otherwise read all unsuccessful jobs for each batch.
CREATE FUNCTION queuety.retry_jobs(ids bigint[])
RETURNS integer LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    v_count integer;
    v_order_keys text[];
BEGIN
    WITH revived AS (
        INSERT INTO queuety.jobs (
            id, created_at, status, run_at, cost_units, rate_units, timeout, max_attempts, priority, handler,
            queue, payload, concurrency_group, concurrency_limit, backoff, after_id, unique_key, trace,
            uses_groups, uses_units, account, tags, parent_run_id, is_cleanup, order_key)
        SELECT id, created_at, CASE WHEN is_unfilled THEN 'unfilled' WHEN order_key IS NULL THEN 'scheduled' ELSE 'in_line' END,
            queuety.now(),
            cost_units, rate_units, timeout, max_attempts, priority, handler, queue, payload,
            concurrency_group, concurrency_limit, backoff, CASE WHEN attempts = 0 THEN after_id END, unique_key, trace,
            uses_groups, uses_units, account, tags, parent_run_id, is_cleanup, order_key
        FROM queuety.finished_jobs
        WHERE id = ANY (ids) AND status || '' <> 'completed' AND run_id IS NULL
        ORDER BY id FOR UPDATE
        ON CONFLICT DO NOTHING
        RETURNING id
    ), gone AS (
        DELETE FROM queuety.finished_jobs WHERE id = ANY (ARRAY(SELECT id FROM revived)) RETURNING order_key
    )
    SELECT count(*), array_agg(order_key) INTO v_count, v_order_keys FROM gone;
    PERFORM queuety.notify_due(0), queuety.note_keys(v_order_keys);
    RETURN v_count;
END $$;

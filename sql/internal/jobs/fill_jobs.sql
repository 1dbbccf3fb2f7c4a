-- Gives jobs that were dispatched from SQL what their templates come to. `specs` has a job_spec for each id.
CREATE FUNCTION queuety.fill_jobs(ids bigint[], specs jsonb)
RETURNS void LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    v_order_keys text[];
BEGIN
    WITH filled AS (
        UPDATE queuety.jobs SET status = CASE WHEN order_key IS NULL THEN 'pending' ELSE 'in_line' END,
            (concurrency_group, cost_units, rate_units, uses_groups, uses_units, account, batch_key) = (
                SELECT s.concurrency_group, s.cost_units, s.rate_units, s.uses_groups, s.uses_units, s.account, queuety.batch_key(s)
                FROM jsonb_populate_record(NULL::queuety.job_spec, specs -> id::text) AS s)
        WHERE id = ANY (ids) RETURNING order_key
    )
    SELECT array_agg(order_key) INTO v_order_keys FROM filled;
    PERFORM queuety.notify_workers('j', ids[1]::text), queuety.note_keys(v_order_keys);
END $$;

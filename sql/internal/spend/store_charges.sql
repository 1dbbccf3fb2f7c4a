-- Ends charges and then makes new ones, so that what the settles free can be used at once. `endings` and `requests`
-- are JSON arrays of charge_ending and charge_request. Returns:
--   replies   A charge_reply for each request, in order.
--   deferred  The ids of the endings that were left, because somebody holds one of their meters.
--   woken     The meters at which waiting charges should try again.
-- OFFSET 0 keeps the planner from making the check of claims a join, so each is one lookup by id.
CREATE FUNCTION queuety.store_charges(
    endings jsonb, requests jsonb, OUT replies queuety.charge_reply[], OUT deferred bigint[], OUT woken bigint[]
) LANGUAGE plpgsql AS $$
DECLARE
    v_requests queuety.charge_request[] := '{}';
    v_endings queuety.charge_ending[] := '{}';
    v_runs bigint[];
    v_accounts text[];
    v_charged bigint[];
    v_freed bigint[];
    v_busy bigint[];
BEGIN
    IF requests IS NOT NULL THEN
        PERFORM queuety.make_ids_safe();
        v_requests := ARRAY(SELECT jsonb_populate_recordset(NULL::queuety.charge_request, requests));
        SELECT array_agg(DISTINCT run_id) FILTER (WHERE run_id IS NOT NULL), array_agg(DISTINCT account) FILTER (WHERE account IS NOT NULL)
        INTO v_runs, v_accounts FROM unnest(v_requests);
        PERFORM queuety.create_meters(v_runs, v_accounts);
        v_requests := ARRAY(
            SELECT ROW(r.amount, r.job_id, r.claim, r.permit_id, r.run_id, r.account, r.tags, r.labels, r.is_cleanup, r.stalls,
                own.meter_ids, own.root_id,
                r.claim IS NOT NULL AND NOT EXISTS (SELECT FROM queuety.live_claims WHERE job_id = r.job_id AND claim = r.claim OFFSET 0)
            )::queuety.charge_request
            FROM unnest(v_requests) WITH ORDINALITY AS r, queuety.meters_of(r.run_id, r.account) AS own ORDER BY ordinality);
        v_charged := ARRAY(SELECT DISTINCT unnest(meter_ids) FROM unnest(v_requests));
    END IF;
    IF endings IS NOT NULL THEN
        v_endings := ARRAY(
            SELECT ROW(e.id, e.amount, e.labels, e.is_withdrawn, own.meter_ids)::queuety.charge_ending
            FROM jsonb_populate_recordset(NULL::queuety.charge_ending, endings) AS e
            LEFT JOIN queuety.charges AS c ON c.id = e.id, queuety.meters_of(c.run_id, c.account) AS own);
        v_freed := ARRAY(SELECT DISTINCT unnest(meter_ids) FROM unnest(v_endings));
    END IF;

    v_busy := CASE WHEN v_charged || v_freed = '{}' THEN '{}' ELSE queuety.lock_meters(v_charged || v_freed) END;
    IF v_busy <> '{}' THEN
        deferred := ARRAY(SELECT id FROM unnest(v_endings) WHERE meter_ids && v_busy);
        v_endings := ARRAY(SELECT e FROM unnest(v_endings) AS e WHERE NOT e.meter_ids && v_busy);
        v_freed := ARRAY(SELECT DISTINCT unnest(meter_ids) FROM unnest(v_endings));
    END IF;
    IF v_endings <> '{}' THEN
        PERFORM queuety.end_charges(v_endings);
        woken := queuety.wake_charges(v_freed);
    END IF;
    IF requests IS NOT NULL THEN
        replies := queuety.make_charges(v_requests, v_charged, v_busy);
    END IF;
END $$;

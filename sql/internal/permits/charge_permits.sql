-- Ends charges, and makes those of the permits that a claim has just admitted. A permit whose charge is not stored
-- is ended at once with all its units given back, so it has taken nothing. The caller holds its groups' locks.
CREATE FUNCTION queuety.charge_permits(
    admitted queuety.claimed_job[], admitted_at timestamptz, endings jsonb,
    OUT verdicts queuety.permit_verdict[], OUT deferred bigint[]
) LANGUAGE plpgsql AS $$
DECLARE
    v_ids bigint[];
    v_requests jsonb;
    v_stored record;
    v_unpaid queuety.permit_ending[];
BEGIN
    IF cardinality(admitted) > 0 THEN
        SELECT array_agg(ROW(id, NULL)::queuety.permit_verdict) FILTER (WHERE charge = 'null'),
            array_agg(id) FILTER (WHERE charge <> 'null'),
            jsonb_agg(charge::jsonb || jsonb_build_object('permit_id', id)) FILTER (WHERE charge <> 'null')
        INTO verdicts, v_ids, v_requests
        FROM unnest(admitted) AS a, LATERAL (
            SELECT coalesce(a.payload, (SELECT payload FROM queuety.jobs WHERE id = a.id)) AS charge) AS found;
    END IF;
    IF v_requests IS NULL AND endings IS NULL THEN
        RETURN;
    END IF;

    v_stored := queuety.store_charges(endings, v_requests);
    deferred := v_stored.deferred;
    FOR k IN 1 .. coalesce(cardinality(v_ids), 0) LOOP
        verdicts := verdicts || ROW(v_ids[k], to_json(v_stored.replies[k]))::queuety.permit_verdict;
        CONTINUE WHEN (v_stored.replies[k]).verdict = 'stored';
        v_unpaid := v_unpaid || (
            SELECT ROW(id, admitted_at, array_fill(0, ARRAY[coalesce(cardinality(uses_units), 0)]), NULL)::queuety.permit_ending
            FROM queuety.jobs WHERE id = v_ids[k]);
    END LOOP;
    IF v_unpaid IS NOT NULL THEN
        PERFORM queuety.end_permits(v_unpaid);
    END IF;
END $$;

-- Refuses those of the waiting permits whose spend is more than a limit has left even if every open charge came to
-- nothing, so that they don't wait in vain. It only reads: the charge itself is decided when a permit is admitted.
-- Appending '' hides the status from the planner, so that it finds the rows by id and not by another index.
CREATE FUNCTION queuety.refuse_hopeless_permits(ids bigint[])
RETURNS queuety.permit_verdict[] LANGUAGE plpgsql AS $$
DECLARE
    v_now timestamptz := queuety.now();
    v_requests queuety.charge_request[];
    v_verdicts queuety.permit_verdict[];
BEGIN
    v_requests := ARRAY(
        SELECT jsonb_populate_record(NULL::queuety.charge_request, payload::jsonb || jsonb_build_object('permit_id', id))
        FROM queuety.jobs WHERE id = ANY (ids) AND status || '' = 'pending' AND payload <> 'null');
    IF v_requests = '{}' THEN
        RETURN NULL;
    END IF;
    PERFORM queuety.create_meters(
        ARRAY(SELECT DISTINCT run_id FROM unnest(v_requests) WHERE run_id IS NOT NULL),
        ARRAY(SELECT DISTINCT account FROM unnest(v_requests) WHERE account IS NOT NULL));
    WITH asked AS MATERIALIZED (
        SELECT request, own.meter_ids FROM (SELECT unnest(v_requests) AS request) AS given,
            queuety.meters_of((request).run_id, (request).account) AS own
    ), uses AS MATERIALIZED (
        SELECT * FROM unnest(queuety.find_open_use(
            queuety.find_meter_limits(ARRAY(SELECT DISTINCT unnest(meter_ids) FROM asked), v_now), v_now))
    )
    SELECT array_agg(ROW((request).permit_id, refusal.reply)::queuety.permit_verdict) INTO v_verdicts FROM asked, LATERAL (
        SELECT json_build_object('verdict', 'refused', 'budget', budget, 'allowed', room, 'needed', used + (request).amount) AS reply
        FROM uses, LATERAL (SELECT allowed + queuety.extra_room(request, budget) AS room) AS extra
        WHERE id = ANY (meter_ids) AND (request).amount > greatest(0, room - used + open)
        ORDER BY array_position(meter_ids, id) LIMIT 1
    ) AS refusal;
    DELETE FROM queuety.jobs WHERE id = ANY (ARRAY(SELECT id FROM unnest(v_verdicts)));
    RETURN v_verdicts;
END $$;

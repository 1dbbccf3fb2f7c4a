-- A charge has an owner, which pays for it: its job, run and account, any of which may be missing. It also has a
-- holder, which keeps it open: the permit's row in `jobs` if there is one, and otherwise the job's claim.
-- Money that is spent already comes with no claim, so that it is stored even if its job has been cancelled.
-- `stalls` are the open charges that can't be settled for as long as this one waits.
-- `meter_ids`, `root_id` and `is_superseded` are filled in by store_charges.
CREATE TYPE queuety.charge_request AS (
    amount bigint, job_id bigint, claim bigint, permit_id bigint, run_id bigint, account text, tags jsonb, labels jsonb,
    is_cleanup boolean, stalls bigint[], meter_ids bigint[], root_id bigint, is_superseded boolean
);

-- The verdict is one of:
--   stored      The charge is in the ledger, under `id`.
--   refused     It would pass the limit that `budget` names.
--   waits       It would fit but for open charges. Try again when `meter_id` is woken. `awaiting` are the open charges
--               of those who await this job's result. They are stalled now, so the next try lists them in `stalls`.
--   busy        Somebody holds one of its meters. Try again later.
--   superseded  Its job was cancelled or taken back.
--   orphaned    Its run was deleted, so its limits are unknown.
CREATE TYPE queuety.charge_reply AS (
    verdict text, id bigint, meter_id bigint, budget text, allowed numeric, needed numeric, awaiting bigint[]
);

-- How far a charge may go past a limit. A compensation or a hook gets its definition's cleanup_spend on top of
-- the limits of its run and trees. An account's allowance holds for it as for any other.
CREATE FUNCTION queuety.extra_room(request queuety.charge_request, budget text)
RETURNS bigint LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN request.is_cleanup AND budget <> 'allowance'
        THEN coalesce(queuety.run_limit(request.run_id, 'cleanup_spend'), 0) ELSE 0 END
$$;

-- Stores, in order, the requests that fit all their limits. Then it decides whether each of the others waits or is
-- refused. The caller has locked their `meters`, except for the `busy` ones. Returns a reply for every request.
CREATE FUNCTION queuety.make_charges(requests queuety.charge_request[], meters bigint[], busy bigint[])
RETURNS queuety.charge_reply[] LANGUAGE plpgsql AS $$
DECLARE
    v_now timestamptz := queuety.now();
    v_limits queuety.meter_limit[] := queuety.find_meter_limits(meters, v_now);
    v_limited bigint[] := ARRAY(SELECT id FROM unnest(v_limits));
    v_used numeric[] := ARRAY(SELECT used FROM unnest(v_limits));
    v_replies queuety.charge_reply[] := array_fill(NULL::queuety.charge_reply, ARRAY[cardinality(requests)]);
    v_verdict text;
    v_request queuety.charge_request;
    v_meter bigint;
    v_at integer;
    v_ids bigint[] := array_fill(NULL::bigint, ARRAY[cardinality(requests)]);
    v_too_large integer[];
    v_changes queuety.meter_change[];
    v_accounts text[];
    v_unstalled bigint[];
    k integer := 0;
BEGIN
    <<requests>>
    FOREACH v_request IN ARRAY requests LOOP
        k := k + 1;
        v_verdict := CASE WHEN v_request.is_superseded THEN 'superseded'
            WHEN v_request.run_id IS NOT NULL AND v_request.root_id IS NULL THEN 'orphaned'
            WHEN v_request.meter_ids && busy THEN 'busy' END;
        IF v_verdict IS NOT NULL THEN
            v_replies[k] := ROW(v_verdict, NULL, NULL, NULL, NULL, NULL, NULL);
            CONTINUE;
        END IF;
        IF v_request.amount > 0 AND v_request.meter_ids && v_limited THEN
            FOREACH v_meter IN ARRAY v_request.meter_ids LOOP
                v_at := array_position(v_limited, v_meter);
                IF v_used[v_at] + v_request.amount > (v_limits[v_at]).allowed + queuety.extra_room(v_request, (v_limits[v_at]).budget) THEN
                    v_too_large := v_too_large || k;
                    CONTINUE requests;
                END IF;
            END LOOP;
            FOREACH v_meter IN ARRAY v_request.meter_ids LOOP
                v_at := array_position(v_limited, v_meter);
                CONTINUE WHEN v_at IS NULL;
                v_used[v_at] := v_used[v_at] + v_request.amount;
            END LOOP;
        END IF;
        v_ids[k] := nextval('queuety.charge_ids');  -- store_charges has called make_ids_safe().
        v_replies[k] := ROW('stored', v_ids[k], NULL, NULL, NULL, NULL, NULL);
        IF v_request.stalls IS NOT NULL THEN
            v_unstalled := v_unstalled || v_request.stalls;
        END IF;
    END LOOP;

    WITH stored AS (
        SELECT * FROM unnest(requests, v_ids) AS r (
            amount, job_id, claim, permit_id, run_id, account, tags, labels, is_cleanup, stalls, meter_ids, root_id,
            is_superseded, id)
        WHERE id IS NOT NULL
    ), in_ledger AS (
        INSERT INTO queuety.charges (id, at, amount, job_id, run_id, root_id, is_settled, account, labels, tags)
        SELECT id, v_now, amount, job_id, run_id, root_id, false, account, labels, tags FROM stored
    ), held AS (
        INSERT INTO queuety.open_charges (id, amount, made_at, holder_id, claim, meter_ids)
        SELECT id, amount, v_now, coalesce(permit_id, job_id), CASE WHEN permit_id IS NULL THEN claim END, meter_ids
        FROM stored WHERE meter_ids <> '{}'
    )
    SELECT array_agg(ROW(meter_ids, v_now, amount, amount)::queuety.meter_change) FILTER (WHERE meter_ids <> '{}'),
        array_agg(DISTINCT account) FILTER (WHERE account IS NOT NULL)
    INTO v_changes, v_accounts FROM stored;
    IF v_accounts IS NOT NULL THEN
        PERFORM queuety.take_readings(v_accounts, v_now);
    END IF;
    IF v_changes IS NOT NULL THEN
        PERFORM queuety.change_meters(v_changes);
    END IF;
    IF v_unstalled IS NOT NULL THEN
        PERFORM queuety.mark_stalled(v_unstalled, false);
    END IF;
    IF v_too_large IS NOT NULL THEN
        v_replies := queuety.wait_or_refuse(requests, v_replies, v_too_large, meters, v_now);
    END IF;
    RETURN v_replies;
END $$;

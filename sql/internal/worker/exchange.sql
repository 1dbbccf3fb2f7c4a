-- A worker's one call: settle what it has finished, do the chores if asked, and claim more. Rows with
-- no id are JSON reports. It waits for rows first and takes the scopes' locks last.
--
-- The plans are pinned, because a queue's statistics are always stale.
CREATE FUNCTION queuety.exchange(
    worker bigint, worker_connection integer, new_floor bigint,
    done_ids bigint[], done_claims bigint[], done_results text[], outcomes text, moves text,
    chores text,
    room integer, queues text[], handlers text[], caps integer[], needs bigint[], memory bigint,
    takes_suspect boolean, is_patient boolean, cursors text, hint_keys text[], hint_heads bigint[]
) RETURNS SETOF queuety.claimed_job LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off SET enable_mergejoin = off
SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    v_commit record;
    v_added bigint[];
    v_done integer;
    v_room integer;
    v_claim bigint;
    v_began timestamptz;
    v_walked double precision;
    v_walk record;
    v_lanes queuety.lane[];
BEGIN
    -- The row's lock keeps this worker from being reaped meanwhile. The shared lock lets a change of
    -- limits wait for the claims that are under way.
    SELECT CASE WHEN lease_until > queuety.now() THEN room ELSE 0 END INTO room
    FROM queuety.workers, pg_advisory_xact_lock_shared(hashtext('queuety.limits'), 0)
    WHERE id = worker AND connection = worker_connection FOR KEY SHARE OF workers;
    IF NOT FOUND THEN
        RETURN NEXT queuety.report_row('{"is_gone": true}');
        RETURN;
    END IF;

    IF moves IS NOT NULL THEN
        v_commit := queuety.commit_moves(moves::jsonb, false, true);
        v_added := v_commit.added;
        RETURN NEXT queuety.report_row(json_build_object('moved', v_commit.run_ids, 'woken', v_commit.woken));
    END IF;
    IF done_ids IS NOT NULL THEN
        v_done := queuety.finish_jobs(done_ids, done_claims, NULL, done_results, NULL, NULL, true);
    END IF;
    IF outcomes IS NOT NULL THEN
        PERFORM queuety.settle_jobs(outcomes::jsonb);
    END IF;
    -- Only after the outcomes, which can take long: the lease's renewal waits for this row.
    IF new_floor IS NOT NULL THEN
        UPDATE queuety.workers SET claim_floor = new_floor WHERE id = worker;
    END IF;
    IF chores IS NOT NULL THEN
        RETURN NEXT queuety.report_row(queuety.do_chores(worker, handlers, chores::jsonb));
    END IF;

    IF room > 0 THEN
        v_claim := nextval('queuety.claims');
        v_began := clock_timestamp();
        v_walk := queuety.find_lanes(queues, cursors::jsonb, hint_keys, hint_heads);
        v_walked := date_part('epoch', clock_timestamp() - v_began);
        v_lanes := v_walk.lanes;
        IF cardinality(v_lanes) = 1 THEN
            v_room := queuety.room_in_lane(v_lanes[1], room, array_position(handlers, (v_lanes[1]).handler), caps, needs, is_patient);
        END IF;
        IF v_room IS NOT NULL THEN
            RETURN QUERY SELECT * FROM queuety.take_jobs(NULL, v_lanes[1], v_room, worker, v_claim, queuety.now(), false);
            GET DIAGNOSTICS v_done = ROW_COUNT;
            IF v_room < room AND v_done = v_room THEN
                RETURN NEXT queuety.report_row('{"blocked": true}');
            END IF;
        ELSIF cardinality(v_lanes) > 0 THEN
            RETURN QUERY SELECT * FROM queuety.claim_jobs(
                worker, v_claim, room, queues IS NOT NULL, handlers, caps, needs, memory, takes_suspect, is_patient, v_lanes, v_walk.cut);
        END IF;
        RETURN NEXT queuety.report_row(json_build_object(
            'claim', v_claim, 'now', date_part('epoch', queuety.now()), 'walked', v_walked, 'lanes', cardinality(v_lanes)));
        IF hint_keys IS NOT NULL OR v_walked > 0.0004 THEN
            RETURN NEXT queuety.report_row(json_build_object('heads', (
                SELECT json_object_agg(key, head) FROM unnest(v_lanes[:64]))));
        END IF;
    END IF;

    -- Wake the others only for the jobs that this worker added and left.
    IF v_added IS NOT NULL AND (cardinality(v_added) > room OR EXISTS (
        SELECT FROM queuety.jobs WHERE id = ANY (v_added) AND status || '' = 'pending'
    )) THEN
        PERFORM queuety.notify_workers('j', v_added[1]::text, worker);
    END IF;
END $$;

CREATE FUNCTION queuety.report_row(report json)
RETURNS queuety.claimed_job LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    v_row queuety.claimed_job;
BEGIN
    v_row.payload := report::text;
    RETURN v_row;
END $$;

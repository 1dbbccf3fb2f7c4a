-- Claims up to `room` jobs from the lanes that find_lanes saw. It adds them to `reply`.
--
-- Lanes are chosen first, then their limited scopes are locked, and only then is their use summed, in a
-- statement of its own whose snapshot is fresh. Lanes with no limit take no lock.
--
-- `caps`, `needs` and `memory` are the worker's own limits: the most jobs of each handler, the bytes
-- that each takes, and the bytes to share out. Each is NULL where it can't bind.
CREATE FUNCTION queuety.claim_jobs(
    reply queuety.claim_reply, worker bigint, new_claim bigint, room integer, is_in_order boolean, handlers text[], caps integer[], needs bigint[],
    memory bigint, takes_suspect boolean, is_patient boolean, seen queuety.lane[], cut text[]
) RETURNS queuety.claim_reply LANGUAGE plpgsql AS $$
DECLARE
    v_now timestamptz := queuety.now();
    v_plan record := queuety.plan_turns(seen, handlers, caps, needs);
    v_lanes queuety.lane[] := v_plan.lanes;
    v_handler_scopes integer[] := v_plan.handler_scopes;
    v_turns queuety.turn[] := v_plan.turns;
    v_keys text[] := v_plan.keys;
    v_locks text[] := v_plan.locks;
    v_closed boolean[];             -- the lanes whose next job can't start
    v_scopes queuety.scope[];
    v_scopes_before queuety.scope[];
    v_has_units boolean := false;   -- whether any scope has a budget, a rate or a pause

    -- A round, and its queue's part in it
    v_round record;
    v_picked tid[];
    v_quota integer;
    v_left integer;
    v_share integer;

    -- A turn, and its oldest jobs. The integers are positions in the arrays above.
    t integer;
    v_turn queuety.turn;
    v_queue integer;
    v_group integer;
    v_wanted integer;
    v_oldest record;

    -- One of those jobs
    n integer;
    v_lane queuety.lane;
    v_handler integer;
    v_scope queuety.scope;
    v_refusal queuety.refusal;

    -- What the claim leaves behind
    v_taken queuety.claimed_job[];
    v_refusals queuety.refusal[];
    v_later_refusals queuety.refusal[];     -- of groups that were served, which yield to those that were not
    v_full_queues text[] := '{}';
    v_frees_at timestamptz;
    v_again boolean := false;
    v_deferred boolean := false;
    v_next record;
BEGIN
    IF v_lanes IS NOT NULL THEN
        v_closed := array_fill(false, ARRAY[cardinality(v_lanes)]);
        v_scopes := queuety.find_limits(v_keys, v_now);
        FOREACH v_scope IN ARRAY v_scopes LOOP
            CONTINUE WHEN NOT queuety.is_limited(v_scope);
            v_locks := v_locks || v_scope.key;
            v_has_units := true;
        END LOOP;
    END IF;
    IF v_locks IS NOT NULL THEN
        IF NOT queuety.lock_scopes(v_locks, is_patient) THEN
            reply.gave_way := true;
            reply.is_blocked := true;
            RETURN reply;
        END IF;
        v_now := queuety.now();
        v_scopes := CASE WHEN v_has_units THEN queuety.find_usage(v_scopes, v_keys, v_now)
            ELSE queuety.find_active(v_scopes, v_keys) END;
        v_scopes_before := v_scopes;
    END IF;

    FOR round IN 1 .. 40 LOOP
        EXIT WHEN room <= 0;
        v_round := queuety.next_round(v_turns, is_in_order);
        EXIT WHEN v_round.queue_count = 0;
        v_again := v_again OR round = 40;
        v_quota := (room + v_round.queue_count - 1) / v_round.queue_count;
        v_picked := '{}';
        v_queue := 0;

        FOREACH t IN ARRAY v_round.members LOOP
            v_turn := v_turns[t];
            v_group := v_turn.group_scope;
            IF v_turn.queue_scope <> v_queue THEN
                v_queue := v_turn.queue_scope;
                v_left := least(v_quota, room - cardinality(v_picked));
                v_share := ceil(greatest(1, least(v_left, (v_scopes[v_queue]).budget - (v_scopes[v_queue]).active_units))
                    / v_round.peers[v_queue]);
            END IF;
            CONTINUE WHEN v_left = 0;

            -- Look at one more than can fit, so that the job that doesn't is refused and gets its reservation.
            v_scope := v_scopes[v_group];
            v_wanted := least(v_share, v_left, 1 + greatest(0, least(
                v_left, v_scope.budget - v_scope.active_units, v_turn.concurrency_limit - v_scope.active_jobs,
                CASE WHEN v_turn.first_lane = v_turn.last_lane
                    THEN caps[array_position(handlers, (v_lanes[v_turn.first_lane]).handler)] END)));
            SELECT array_agg(tid) AS tids, array_agg(id) AS ids, array_agg(k) AS lanes, array_agg(cost_units) AS costs,
                array_agg(rate_units) AS rates, count(*)::integer AS count, sum(cost_units) AS cost, sum(rate_units) AS rate,
                max(place) AS last_place
            INTO v_oldest FROM (
                SELECT k, j.* FROM generate_series(v_turn.first_lane, v_turn.last_lane) AS k, LATERAL (
                    SELECT tid, id, cost_units, rate_units, place FROM queuety.pending_jobs
                    WHERE lane = (v_lanes[k]).key AND place >= greatest((v_lanes[k]).head, v_turn.next_place)
                    ORDER BY place LIMIT v_wanted
                ) AS j
                WHERE NOT v_closed[k] ORDER BY place LIMIT v_wanted
            ) AS oldest;
            v_turn.is_open := v_oldest.count = v_wanted;
            v_turn.next_place := v_oldest.last_place + 1;

            -- Most turns fit whole, which takes one check instead of one a job.
            IF v_turn.goes_whole AND v_locks IS NOT NULL AND v_oldest.count > 0 THEN
                v_turn.goes_whole := v_scope.reservations IS NULL AND (v_scopes[v_queue]).reservations IS NULL
                    AND (queuety.check_admission(ARRAY[NULL, v_scope, v_scopes[v_queue]], NULL, NULL,
                        v_turn.concurrency_limit, v_oldest.count, v_oldest.cost, v_oldest.rate)).reason IS NULL;
                FOR k IN v_turn.first_lane .. v_turn.last_lane LOOP
                    v_turn.goes_whole := v_turn.goes_whole AND (v_scopes[v_handler_scopes[k]]).rate IS NULL;
                END LOOP;
                IF v_turn.goes_whole THEN
                    v_scopes[v_group] := queuety.admit(v_scope, NULL, v_oldest.count, v_oldest.cost, v_oldest.rate);
                    v_scopes[v_queue] := queuety.admit(v_scopes[v_queue], NULL, v_oldest.count, v_oldest.cost, v_oldest.rate);
                END IF;
            END IF;
            IF v_turn.goes_whole THEN
                v_picked := v_picked || v_oldest.tids;
                v_left := v_left - v_oldest.count;
                v_turn.is_served := v_turn.is_served OR v_oldest.count > 0;
                v_turns[t] := v_turn;
                CONTINUE;
            END IF;

            FOR job IN 1 .. v_oldest.count LOOP
                n := v_oldest.lanes[job];
                CONTINUE WHEN v_closed[n];
                v_lane := v_lanes[n];
                v_handler := array_position(handlers, v_lane.handler);
                IF caps[v_handler] <= 0 OR needs[v_handler] > memory OR v_lane.is_suspect AND NOT takes_suspect THEN
                    v_closed[n] := true;
                    v_deferred := true;
                    CONTINUE;
                END IF;

                IF v_locks IS NOT NULL THEN
                    v_refusal := queuety.check_admission(
                        ARRAY[v_scopes[v_handler_scopes[n]], v_scopes[v_group], v_scopes[v_queue]], v_oldest.ids[job],
                        v_lane.priority, v_lane.concurrency_limit, 1, v_oldest.costs[job], v_oldest.rates[job]);
                    IF v_refusal.reason IS NOT NULL THEN
                        v_closed[n] := true;
                        IF v_refusal.reason LIKE 'oversized%' THEN
                            PERFORM queuety.park_oversized(v_lane, v_refusal);
                            v_again := true;
                        ELSIF v_turn.is_served THEN
                            v_later_refusals := v_later_refusals || v_refusal;
                        ELSE
                            v_refusals := v_refusals || v_refusal;
                        END IF;
                        IF v_refusal.reason LIKE 'queue%' THEN
                            v_full_queues := v_full_queues || v_lane.queue;
                        END IF;
                        v_frees_at := least(v_frees_at,
                            queuety.frees_at(v_scopes[array_position(v_keys, v_refusal.scope)], v_refusal, v_now));
                        CONTINUE;
                    END IF;
                    FOREACH n IN ARRAY ARRAY[v_handler_scopes[n], v_group, v_queue] LOOP
                        v_scopes[n] := queuety.admit(v_scopes[n], v_oldest.ids[job], 1, v_oldest.costs[job], v_oldest.rates[job]);
                    END LOOP;
                END IF;

                IF caps IS NOT NULL THEN
                    caps[v_handler] := caps[v_handler] - 1;
                    memory := memory - coalesce(needs[v_handler], 0);
                END IF;
                takes_suspect := takes_suspect AND NOT v_lane.is_suspect;
                v_picked := v_picked || v_oldest.tids[job];
                v_left := v_left - 1;
                v_turn.is_served := true;
            END LOOP;
            v_turn.is_open := v_turn.is_open AND false = ANY (v_closed[v_turn.first_lane : v_turn.last_lane]);
            v_turns[t] := v_turn;
        END LOOP;

        CONTINUE WHEN cardinality(v_picked) = 0;
        v_taken := queuety.take_jobs(v_picked, NULL, NULL, worker, new_claim, v_now, v_locks IS NOT NULL);
        reply.jobs := reply.jobs || v_taken;
        room := room - cardinality(v_taken);
        v_again := v_again OR cardinality(v_taken) < cardinality(v_picked) AND (v_locks IS NOT NULL OR v_deferred);
    END LOOP;

    v_refusals := v_refusals || v_later_refusals;
    IF v_has_units THEN
        PERFORM queuety.record_starts(v_scopes, v_scopes_before, v_now);
        IF v_refusals IS NOT NULL THEN
            PERFORM queuety.reserve_units(worker, v_keys, v_refusals, v_now);
        END IF;
    END IF;
    v_next := queuety.move_cursors(seen, cut, v_lanes, v_turns, v_full_queues, is_in_order, room > 0);
    IF cut IS NOT NULL AND v_refusals IS NOT NULL THEN
        v_next.cursors := v_next.cursors || queuety.reserved_cursors(worker, v_keys, v_now);
    END IF;
    reply.has_more := v_again;
    reply.is_blocked := v_refusals IS NOT NULL;
    reply.is_deferred := v_deferred;
    reply.frees_in := date_part('epoch', v_frees_at - v_now);
    reply.cursors := v_next.cursors;
    reply.served := v_next.served;
    reply.cut := v_next.unseen;
    RETURN reply;
END $$;

-- Takes jobs that need more than a whole budget or rate out of their lane, a batch at a time.
CREATE FUNCTION queuety.park_oversized(from_lane queuety.lane, refusal queuety.refusal)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE queuety.jobs SET status = 'oversized' WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM queuety.jobs WHERE status || '' = 'pending' AND ctid = ANY (ARRAY(
            SELECT tid FROM queuety.pending_jobs
            WHERE lane = from_lane.key AND place >= from_lane.head ORDER BY place LIMIT 2000))
        AND CASE refusal.reason WHEN 'oversized_cost' THEN cost_units ELSE rate_units END > refusal.allowed
        FOR UPDATE SKIP LOCKED));
END $$;

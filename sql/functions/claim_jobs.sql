-- Claims up to `room` jobs from the lanes that find_lanes saw. The last row has no id: its payload is a JSON report for the worker.
--
-- Candidates are chosen first, then their limited scopes are locked, and only then is their use summed,
-- in a statement of its own whose snapshot is fresh. Lanes with no limit take no lock.
--
-- `caps`, `needs` and `memory` are the worker's own limits: the most jobs of each handler, the bytes
-- that each takes, and the bytes to share out. Each is NULL where it can't bind.
CREATE OR REPLACE FUNCTION queuety.claim_jobs(
    worker bigint, new_claim bigint, room integer, queues text[], handlers text[], caps integer[], needs bigint[],
    memory bigint, takes_suspect boolean, is_patient boolean, seen queuety.lane[], cut text[]
) RETURNS SETOF queuety.claimed_job LANGUAGE plpgsql AS $$
DECLARE
    v_now timestamptz := queuety.now();
    v_lane queuety.lane;
    -- The lanes that this worker can run. A closed lane's key is NULL.
    l_keys text[]; l_heads bigint[]; l_lanes queuety.lane[]; l_scopes integer[];
    -- A turn is one group's lanes in one band.
    t_firsts integer[]; t_lasts integer[]; t_queues integer[]; t_groups integer[]; t_open boolean[];
    t_from bigint[]; t_served boolean[]; t_limits integer[]; t_plain boolean[];
    v_turns integer := 0;
    v_group_end text;
    v_keys text[] := '{}';
    v_scopes queuety.scope[];
    v_scopes_before queuety.scope[];
    v_scope queuety.scope;
    v_locks text[];
    v_round integer[]; v_peers integer[]; v_queue_count integer; v_queue integer; v_priority smallint;
    v_quota integer; v_left integer; v_share integer; v_wanted integer; v_count integer;
    c_tids tid[]; c_ids bigint[]; c_lanes integer[]; c_costs bigint[]; c_rates bigint[];
    v_cost numeric; v_rate numeric; v_place bigint;
    v_picked tid[];
    v_refusal queuety.refusal;
    v_refusals queuety.refusal[]; v_later_refusals queuety.refusal[];
    v_full_queues text[] := '{}';
    v_open_bands text[] := '{}';
    v_moved jsonb := '{}';
    v_served jsonb;
    v_served_queue text;
    v_frees_at timestamptz;
    v_has_units boolean := false;  -- whether any scope has a budget, a rate or a pause
    v_again boolean := false;
    v_deferred boolean := false;
    t integer; q integer; g integer; h integer; n integer := 0;
BEGIN
    FOREACH v_lane IN ARRAY seen LOOP
        CONTINUE WHEN v_lane.handler <> ALL (handlers);
        n := n + 1;
        l_keys[n] := v_lane.key; l_heads[n] := v_lane.head; l_lanes[n] := v_lane;
        IF 'handler:' || v_lane.handler <> ALL (v_keys) THEN v_keys := v_keys || ('handler:' || v_lane.handler); END IF;
        l_scopes[n] := array_position(v_keys, 'handler:' || v_lane.handler);
        IF queuety.group_end(v_lane) IS DISTINCT FROM v_group_end THEN
            v_group_end := queuety.group_end(v_lane);
            v_turns := v_turns + 1;
            IF 'queue:' || v_lane.queue <> ALL (v_keys) THEN v_keys := v_keys || ('queue:' || v_lane.queue); END IF;
            t_queues[v_turns] := array_position(v_keys, 'queue:' || v_lane.queue);
            -- Jobs with no group share the scope '', which no limit matches.
            IF coalesce('group:' || v_lane.concurrency_group, '') <> ALL (v_keys) THEN
                v_keys := v_keys || coalesce('group:' || v_lane.concurrency_group, '');
            END IF;
            t_groups[v_turns] := array_position(v_keys, coalesce('group:' || v_lane.concurrency_group, ''));
            t_firsts[v_turns] := n; t_open[v_turns] := true; t_from[v_turns] := 0; t_plain[v_turns] := true;
        END IF;
        t_lasts[v_turns] := n;
        t_limits[v_turns] := least(t_limits[v_turns], v_lane.concurrency_limit);
        h := array_position(handlers, v_lane.handler);
        IF v_lane.is_suspect OR coalesce(caps[h], needs[h]) IS NOT NULL THEN t_plain[v_turns] := false; END IF;
        IF v_lane.concurrency_limit IS NOT NULL THEN v_locks := v_locks || v_keys[t_groups[v_turns]]; END IF;
    END LOOP;

    IF n > 0 THEN
        v_scopes := queuety.find_limits(v_keys, v_now);
        FOREACH v_scope IN ARRAY v_scopes LOOP
            IF queuety.is_limited(v_scope) THEN
                v_locks := v_locks || v_scope.key;
                v_has_units := true;
            END IF;
        END LOOP;
    END IF;
    IF v_locks IS NOT NULL THEN
        IF NOT queuety.lock_scopes(v_locks, is_patient) THEN
            RETURN NEXT queuety.report_row('{"gave_way": true, "blocked": true}');
            RETURN;
        END IF;
        v_now := queuety.now();
        v_scopes := CASE WHEN v_has_units THEN queuety.find_usage(v_scopes, v_keys, v_now) ELSE queuety.find_active(v_scopes, v_keys) END;
        v_scopes_before := v_scopes;
    END IF;

    -- A round serves the best open band of each queue, or of the first open queue if they are in order.
    FOR round IN 1 .. 40 LOOP
        EXIT WHEN room <= 0;
        v_round := '{}'; v_peers := '{}'; v_queue_count := 0; v_queue := 0; v_picked := '{}';
        FOR t IN 1 .. v_turns LOOP
            CONTINUE WHEN NOT t_open[t];
            IF t_queues[t] <> v_queue THEN
                EXIT WHEN queues IS NOT NULL AND v_queue_count > 0;
                v_queue := t_queues[t]; v_queue_count := v_queue_count + 1;
                v_priority := (l_lanes[t_firsts[t]]).priority;
            END IF;
            CONTINUE WHEN (l_lanes[t_firsts[t]]).priority <> v_priority;
            v_round := v_round || t;
            v_peers[v_queue] := coalesce(v_peers[v_queue], 0) + 1;
        END LOOP;
        EXIT WHEN v_queue_count = 0;
        v_again := v_again OR round = 40;
        v_quota := (room + v_queue_count - 1) / v_queue_count;
        q := 0;

        FOREACH t IN ARRAY v_round LOOP
            IF t_queues[t] <> q THEN
                q := t_queues[t];
                v_left := least(v_quota, room - cardinality(v_picked));
                v_share := ceil(greatest(1, least(v_left, (v_scopes[q]).budget - (v_scopes[q]).active_units)) / v_peers[q]);
            END IF;
            v_wanted := least(v_share, v_left);
            CONTINUE WHEN v_wanted = 0;
            g := t_groups[t];
            -- Look at one more than can fit, so that the job that doesn't is refused and gets its reservation.
            v_wanted := least(v_wanted, 1 + greatest(0, least(v_wanted,
                (v_scopes[g]).budget - (v_scopes[g]).active_units, t_limits[t] - (v_scopes[g]).active_jobs,
                CASE WHEN t_firsts[t] = t_lasts[t] THEN caps[array_position(handlers, (l_lanes[t_firsts[t]]).handler)] END)));

            SELECT array_agg(tid), array_agg(id), array_agg(k), array_agg(cost_units), array_agg(rate_units),
                count(*), sum(cost_units), sum(rate_units), max(place)
            INTO c_tids, c_ids, c_lanes, c_costs, c_rates, v_count, v_cost, v_rate, v_place
            FROM (
                SELECT k, j.* FROM generate_series(t_firsts[t], t_lasts[t]) AS k, LATERAL (
                    SELECT tid, id, cost_units, rate_units, place FROM queuety.pending_jobs
                    WHERE lane = l_keys[k] AND place >= greatest(l_heads[k], t_from[t])
                    ORDER BY place LIMIT v_wanted
                ) AS j
                ORDER BY place LIMIT v_wanted
            ) AS oldest;
            t_open[t] := v_count = v_wanted;
            CONTINUE WHEN v_count = 0;
            t_from[t] := v_place + 1;

            -- Most turns fit whole, which takes one check instead of one a job.
            IF t_plain[t] AND v_locks IS NOT NULL THEN
                t_plain[t] := (v_scopes[g]).reservations IS NULL AND (v_scopes[q]).reservations IS NULL
                    AND (queuety.check_admission(ARRAY[NULL, v_scopes[g], v_scopes[q]], NULL, NULL, t_limits[t], v_count, v_cost, v_rate)).reason IS NULL;
                FOR n IN t_firsts[t] .. t_lasts[t] LOOP
                    t_plain[t] := t_plain[t] AND (v_scopes[l_scopes[n]]).rate IS NULL;
                END LOOP;
            END IF;
            IF t_plain[t] THEN
                IF v_locks IS NOT NULL THEN
                    v_scopes[g] := queuety.admit(v_scopes[g], NULL, v_count, v_cost, v_rate);
                    v_scopes[q] := queuety.admit(v_scopes[q], NULL, v_count, v_cost, v_rate);
                END IF;
                v_picked := v_picked || c_tids; v_left := v_left - v_count; t_served[t] := true;
                CONTINUE;
            END IF;

            FOR c IN 1 .. v_count LOOP
                n := c_lanes[c];
                CONTINUE WHEN l_keys[n] IS NULL;
                v_lane := l_lanes[n];
                h := array_position(handlers, v_lane.handler);
                IF caps[h] <= 0 OR needs[h] > memory OR v_lane.is_suspect AND NOT takes_suspect THEN
                    l_keys[n] := NULL; v_deferred := true;
                    CONTINUE;
                END IF;
                IF v_locks IS NOT NULL THEN
                    v_refusal := queuety.check_admission(ARRAY[v_scopes[l_scopes[n]], v_scopes[g], v_scopes[q]],
                        c_ids[c], v_lane.priority, v_lane.concurrency_limit, 1, c_costs[c], c_rates[c]);
                    IF v_refusal.reason IS NOT NULL THEN
                        l_keys[n] := NULL;
                        IF v_refusal.reason LIKE 'oversized%' THEN
                            PERFORM queuety.park_oversized(v_lane, v_refusal);
                            v_again := true;
                        ELSIF t_served[t] THEN
                            v_later_refusals := v_later_refusals || v_refusal;
                        ELSE
                            v_refusals := v_refusals || v_refusal;
                        END IF;
                        IF v_refusal.reason LIKE 'queue%' THEN v_full_queues := v_full_queues || v_lane.queue; END IF;
                        v_frees_at := least(v_frees_at, queuety.frees_at(v_scopes[array_position(v_keys, v_refusal.scope)], v_refusal, v_now));
                        CONTINUE;
                    END IF;
                    FOREACH n IN ARRAY ARRAY[l_scopes[n], g, q] LOOP
                        v_scopes[n] := queuety.admit(v_scopes[n], c_ids[c], 1, c_costs[c], c_rates[c]);
                    END LOOP;
                END IF;
                IF caps IS NOT NULL THEN caps[h] := caps[h] - 1; memory := memory - coalesce(needs[h], 0); END IF;
                takes_suspect := takes_suspect AND NOT v_lane.is_suspect;
                v_picked := v_picked || c_tids[c]; v_left := v_left - 1; t_served[t] := true;
            END LOOP;
            t_open[t] := t_open[t] AND cardinality(array_remove(l_keys[t_firsts[t] : t_lasts[t]], NULL)) > 0;
        END LOOP;

        CONTINUE WHEN cardinality(v_picked) = 0;
        RETURN QUERY SELECT * FROM queuety.take_jobs(v_picked, NULL, NULL, worker, new_claim, v_now, v_locks IS NOT NULL);
        GET DIAGNOSTICS v_count = ROW_COUNT;
        room := room - v_count;
        v_again := v_again OR v_count < cardinality(v_picked) AND (v_locks IS NOT NULL OR v_deferred);
    END LOOP;

    v_refusals := v_refusals || v_later_refusals;
    IF v_has_units THEN
        FOR n IN 1 .. cardinality(v_keys) LOOP
            v_scope := v_scopes[n];
            CONTINUE WHEN v_scope.rate IS NULL OR v_scope.rate_total = (v_scopes_before[n]).rate_total;
            INSERT INTO queuety.rate_starts VALUES (v_scope.key, v_now, v_scope.rate_total - (v_scopes_before[n]).rate_total,
                v_scope.rate_total, v_now + v_scope.per * interval '1 second');
        END LOOP;
        IF v_refusals IS NOT NULL THEN
            PERFORM queuety.reserve_units(worker, v_keys, v_refusals, v_now);
        END IF;
    END IF;

    -- The next claim starts after the last group and queue that were served. Where the walk was cut
    -- short and all that it found is done with, the next one goes on from there.
    FOR t IN 1 .. v_turns LOOP
        v_lane := l_lanes[t_firsts[t]];
        IF t_open[t] AND cut IS NOT NULL THEN v_open_bands := v_open_bands || queuety.band(v_lane); END IF;
        CONTINUE WHEN t_served[t] IS NULL OR v_turns = 1 AND cut IS NULL;
        v_moved := v_moved || jsonb_build_object(queuety.band(v_lane), queuety.group_end(v_lane));
        IF queues IS NULL AND (t_queues[1] <> t_queues[v_turns] OR '' = ANY (cut)) THEN v_served_queue := v_lane.queue; END IF;
    END LOOP;
    IF cut IS NOT NULL THEN
        v_served := jsonb_strip_nulls(v_moved || jsonb_build_object('', v_served_queue || E'\x02'));
        FOREACH v_lane IN ARRAY seen LOOP
            IF v_lane.queue = ANY (v_full_queues) THEN
                cut := array_remove(cut, queuety.band(v_lane));
            ELSIF queuety.band(v_lane) = ANY (cut) AND (room > 0 OR queuety.band(v_lane) <> ALL (v_open_bands)) THEN
                v_moved := v_moved || jsonb_build_object(queuety.band(v_lane), queuety.group_end(v_lane));
            END IF;
        END LOOP;
        IF '' = ANY (cut) AND room > 0 THEN v_served_queue := v_lane.queue; END IF;
    END IF;
    IF cut IS NOT NULL AND v_refusals IS NOT NULL THEN
        v_moved := v_moved || queuety.reserved_cursors(worker, v_keys, v_now);
    END IF;
    IF v_served_queue IS NOT NULL THEN
        v_moved := v_moved || jsonb_build_object('', v_served_queue || E'\x02');
    END IF;

    RETURN NEXT queuety.report_row(json_build_object(
        'again', v_again, 'blocked', v_refusals IS NOT NULL, 'deferred', v_deferred,
        'frees_in', date_part('epoch', v_frees_at - v_now), 'cursors', v_moved, 'served', v_served,
        'cut', CASE WHEN room > 0 THEN cut END));
END $$;

-- Takes jobs that need more than a whole budget or rate out of their lane, a batch at a time.
CREATE OR REPLACE FUNCTION queuety.park_oversized(from_lane queuety.lane, refusal queuety.refusal)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE queuety.jobs SET status = 'oversized' WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM queuety.jobs WHERE status || '' = 'pending' AND ctid = ANY (ARRAY(
            SELECT tid FROM queuety.pending_jobs
            WHERE lane = from_lane.key AND place >= from_lane.head ORDER BY place LIMIT 2000))
        AND CASE refusal.reason WHEN 'oversized_cost' THEN cost_units ELSE rate_units END > refusal.allowed
        FOR UPDATE SKIP LOCKED));
END $$;

CREATE OR REPLACE FUNCTION queuety.is_limited(s queuety.scope)
RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT coalesce(s.budget, s.rate) IS NOT NULL OR s.paused_until IS NOT NULL
$$;

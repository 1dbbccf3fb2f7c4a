-- What a worker asks for. `ClaimRequest` is its twin, and explains how the worker chooses the ranges.
CREATE TYPE queuety.claim_request AS (
    room queuety.worker_room,
    handlers text,                  -- the names of the worker's handlers, sorted, for unpack_list
    ranges queuety.lane_range[],    -- where to look for lanes, in the order in which they are served
    most_lanes integer,
    is_in_order boolean,            -- whether each queue goes strictly before the next
    recently_served text[],         -- names of queues and keys of groups, the latest last
    arrivals_from bigint,           -- if given, lanes outside the ranges with jobs from this place on are reported
    stops_for_arrivals boolean,     -- whether to claim nothing if there are any
    wants_next_heads boolean,       -- whether to report where each lane goes on after the claim
    reserve_for double precision,   -- the seconds that its reservations last
    waits_for_locks boolean,
    awaited_jobs bigint[], awaited_runs bigint[]    -- if given, only their work is claimed, for slots that are lent
);

-- What became of a lane in a claim. `reason` is that of a refusal, or batch if it waits for more items.
CREATE TYPE queuety.lane_report AS (
    key text, head bigint, range_number integer, handler text,
    last_served integer,            -- the rank of its last admitted job in the claim
    reason text,
    scope text,
    has_reservation boolean,        -- whether the worker has one for the refused job, in any scope
    frees_in double precision,      -- the seconds until a rate, a pause or a batch's wait lets it through
    reservations_ahead integer      -- of the worker's own, in the scope that refused the lane
);

CREATE TYPE queuety.claim_reply AS (
    token bigint,                   -- fences all that the claimed jobs write
    database_time double precision,
    taken queuety.taken_jobs,       -- NULL if it took none
    batch_sizes integer[],
    lanes queuety.lane_report[],    -- NULL if no claim was made, for the sake of arrivals or of another claim's lock
    stop_range integer, stop_key text,  -- as in find_lanes
    search_seconds double precision,
    next_heads bigint[],            -- beside `lanes`, if they were wanted; NULL for a lane that is now empty
    given_up text[],                -- the scopes in which the worker has given up a reservation
    arrivals text[],
    newcomers text[],               -- a few lanes with new jobs, if the claim had room left and stopped before the end
    arrivals_until bigint,          -- the place from which to look for arrivals next time
    next_place bigint,              -- the place that the next job will get
    has_more boolean                -- another claim may find more in the same lanes
);

-- Claims as many jobs as the limits allow and the worker has room for. Its stages are:
--
-- 1. find_lanes: see which lanes have jobs, without reading any backlog.
-- 2. find_limited_scopes and lock_scopes. Lanes with no limit take no lock, and one such lane by itself
--    needs no further stage.
-- 3. find_usage: sum what is in use, in a statement of its own, whose snapshot is taken after the locks.
-- 4. serve_lanes: offer jobs in rounds, have admit_jobs decide, and take those that it admits.
-- 5. record_starts and store_reservations.
CREATE FUNCTION queuety.claim(worker bigint, request queuety.claim_request)
RETURNS queuety.claim_reply LANGUAGE plpgsql AS $$
DECLARE
    v_most_arrivals constant integer := 5000;
    v_most_newcomers constant integer := 16;
    v_reply queuety.claim_reply;
    v_began timestamptz;
    v_found record;
    v_only_places bigint[];
    v_lanes queuety.lane[];
    v_scopes queuety.scope[];
    v_handlers text[];
    v_handler integer;
    v_tids tid[];
    v_served record;
    v_now timestamptz;
BEGIN
    v_reply.token := queuety.next_id('queuety.claims');
    v_reply.next_place := coalesce(pg_sequence_last_value('queuety.job_ids'), 0) + 1;
    v_reply.arrivals_until := least(v_reply.next_place, request.arrivals_from + v_most_arrivals);
    v_reply.has_more := v_reply.arrivals_until < v_reply.next_place;
    IF request.arrivals_from < v_reply.next_place THEN
        v_reply.arrivals := nullif(queuety.find_arrivals(request.ranges, request.arrivals_from, v_reply.arrivals_until - 1), '{}');
        IF v_reply.arrivals IS NOT NULL AND request.stops_for_arrivals THEN
            RETURN v_reply;
        END IF;
    END IF;

    IF request.awaited_jobs IS NOT NULL THEN
        SELECT * INTO request.ranges, v_only_places
        FROM queuety.find_awaited_jobs(request.awaited_jobs, request.awaited_runs, (request.room).slots, request.ranges);
    END IF;

    v_began := clock_timestamp();
    v_found := queuety.find_lanes(request.ranges, request.most_lanes);
    v_reply.search_seconds := date_part('epoch', clock_timestamp() - v_began);
    v_reply.stop_range := v_found.stop_range;
    v_reply.stop_key := v_found.stop_key;
    v_lanes := v_found.lanes;
    IF cardinality(v_lanes) = 0 THEN
        v_reply.lanes := '{}';
        RETURN v_reply;
    END IF;
    -- The worker's ranges are in serving order, and take the turns themselves where one claim can't see all lanes.
    IF request.awaited_jobs IS NOT NULL
        OR v_reply.stop_key IS NULL AND queuety.group_key(v_lanes[1]) <> queuety.group_key(v_lanes[cardinality(v_lanes)])
    THEN
        v_lanes := queuety.sort_lanes(v_lanes, request.recently_served, request.is_in_order);
    END IF;

    v_handlers := queuety.unpack_list(request.handlers);
    v_scopes := queuety.find_limited_scopes(v_lanes);
    IF v_scopes IS NOT NULL THEN
        IF NOT queuety.lock_scopes(queuety.keys_of(v_scopes), request.waits_for_locks) THEN
            RETURN v_reply;
        END IF;
        v_scopes := queuety.find_usage(v_scopes, queuety.now());
    ELSIF cardinality(v_lanes) = 1 AND v_only_places IS NULL AND (v_lanes[1]).handler = ANY (v_handlers) THEN
        v_handler := array_position((request.room).handlers, (v_lanes[1]).handler);
        v_tids := CASE WHEN (request.room).batch_sizes[v_handler] IS NULL THEN queuety.lock_unlimited_jobs(v_lanes[1], request.room, v_handler) END;
        IF v_tids IS NOT NULL THEN
            IF v_tids <> '{}' THEN
                v_reply.taken := ROW(queuety.take_jobs(v_tids, worker, v_reply.token, queuety.now()), false);
            END IF;
            v_reply.lanes := ARRAY[queuety.report_lane(v_lanes[1], nullif(cardinality(v_tids), 0))];
            v_reply.database_time := date_part('epoch', queuety.now());
            RETURN v_reply;
        END IF;
    END IF;

    v_now := queuety.now();
    v_served := queuety.serve_lanes(worker, v_reply.token, v_now, request, v_lanes, queuety.find_rules(v_lanes, v_scopes, v_handlers, (request.room).handlers), v_only_places, v_scopes);
    IF v_scopes IS NOT NULL THEN
        PERFORM queuety.record_starts(v_served.scopes);
        v_reply.given_up := queuety.store_reservations(v_served.scopes, worker, v_now, request.reserve_for);
    END IF;

    IF v_served.jobs || v_served.items <> '{}' THEN
        v_reply.taken := ROW(v_served.jobs || v_served.items, v_scopes IS NOT NULL);
    END IF;
    v_reply.batch_sizes := v_served.batch_sizes;
    v_reply.has_more := v_reply.has_more OR v_served.has_more;
    v_reply.lanes := queuety.report_lanes(worker, v_lanes, v_served.scopes, v_served.last_served, v_served.refusals, v_served.batch_waits, v_now);
    IF request.wants_next_heads THEN
        v_reply.next_heads := queuety.find_heads(v_lanes, v_served.next_places);
    END IF;
    IF v_served.has_room AND v_reply.stop_key IS NOT NULL AND request.arrivals_from < v_reply.next_place THEN
        v_reply.newcomers := (queuety.find_arrivals('{}', request.arrivals_from, v_reply.arrivals_until - 1))[:v_most_newcomers];
    END IF;
    v_reply.database_time := date_part('epoch', queuety.now());
    RETURN v_reply;
END $$;

-- Takes jobs from the lanes, which are in serving order, round by round until the room is full or no lane is open.
CREATE FUNCTION queuety.serve_lanes(
    worker bigint, token bigint, at timestamptz, request queuety.claim_request, lanes queuety.lane[],
    rules queuety.lane_rules[], only_places bigint[],
    INOUT scopes queuety.scope[], OUT jobs tid[], OUT last_served integer[],
    OUT next_places bigint[], OUT refusals queuety.refusal[], OUT has_more boolean, OUT has_room boolean,
    OUT items tid[], OUT batch_sizes integer[], OUT batch_waits double precision[]
) LANGUAGE plpgsql AS $$
DECLARE
    v_most_rounds constant integer := 40;
    v_room queuety.worker_room := request.room;
    v_is_open boolean[];
    v_turns queuety.turn[];
    v_offered record;
    v_batched record;
    v_decided record;
    v_refusal queuety.refusal;
    v_taken tid[];
    v_admitted integer := 0;
BEGIN
    has_more := false;
    FOR k IN 1 .. cardinality(lanes) LOOP
        next_places[k] := (lanes[k]).head;
        v_is_open[k] := (rules[k]).is_known AND NOT coalesce(worker = ANY ((lanes[k]).declined_by), false);
        CONTINUE WHEN v_is_open[k];
        refusals := refusals || ROW(k, NULL, 'other_code', NULL, NULL, NULL)::queuety.refusal;
    END LOOP;

    FOR round IN 1 .. v_most_rounds LOOP
        EXIT WHEN v_room.slots <= 0 OR true <> ALL (v_is_open);
        has_more := has_more OR round = v_most_rounds;
        IF cardinality(lanes) = 1 AND only_places IS NULL THEN
            v_offered := queuety.list_oldest((lanes[1]).key, next_places[1], least(v_room.slots, (rules[1]).most_jobs));
        ELSE
            v_turns := queuety.plan_round(lanes, rules, v_is_open, v_room.slots, request.is_in_order, round = 1);
            v_offered := queuety.list_candidates(v_turns, lanes, next_places, only_places, v_is_open);
        END IF;
        v_is_open := v_offered.is_open;
        IF (request.room).batch_sizes IS NOT NULL AND v_offered.candidates IS NOT NULL THEN
            v_batched := queuety.form_batches(v_offered.candidates, lanes, rules, (request.room).batch_sizes, (request.room).batch_waits, at);
            v_offered.candidates := v_batched.candidates;
            has_more := has_more OR v_batched.has_more;
            FOR k IN 1 .. cardinality(lanes) LOOP
                CONTINUE WHEN v_batched.lane_waits[k] IS NULL;
                batch_waits[k] := v_batched.lane_waits[k];
                v_is_open[k] := false;
            END LOOP;
        END IF;
        CONTINUE WHEN v_offered.candidates IS NULL;

        v_decided := queuety.admit_jobs(
            v_offered.candidates, rules, worker, v_admitted, scopes, v_room, next_places, last_served);
        scopes := v_decided.scopes;
        v_room := v_decided.room;
        next_places := v_decided.next_places;
        last_served := v_decided.last_served;
        FOREACH v_refusal IN ARRAY coalesce(v_decided.refusals, '{}') LOOP
            v_is_open[v_refusal.lane_number] := false;
            refusals := refusals || v_refusal;
            CONTINUE WHEN NOT starts_with(v_refusal.reason, 'oversized');
            -- The jobs behind the oversized ones must not be overtaken, so the next claim starts afresh.
            PERFORM queuety.park_oversized(lanes[v_refusal.lane_number], rules[v_refusal.lane_number], scopes);
            has_more := true;
        END LOOP;

        v_admitted := v_admitted + coalesce(cardinality(v_decided.admitted), 0);
        IF (request.room).batch_sizes IS NOT NULL THEN
            v_batched := queuety.take_batches(v_batched.batches, worker, token, at, v_decided.admitted);
            v_decided.admitted := nullif(v_batched.admitted, '{}');
            items := items || v_batched.items;
            batch_sizes := batch_sizes || v_batched.sizes;
            v_room.slots := v_room.slots - coalesce(cardinality(v_batched.sizes), 0);
        END IF;
        IF v_decided.admitted IS NOT NULL THEN
            v_taken := queuety.take_jobs(queuety.lock_admitted_jobs(v_decided.admitted), worker, token, at);
            jobs := jobs || v_taken;
            v_room.slots := v_room.slots - cardinality(v_taken);
            -- A job that another worker took meanwhile was counted against the limits here, and may have kept one out.
            has_more := has_more OR cardinality(v_taken) < cardinality(v_decided.admitted) AND refusals IS NOT NULL;
        END IF;
        EXIT WHEN has_more;
    END LOOP;
    has_room := v_room.slots > 0;
END $$;

-- Takes the jobs that need more than a whole budget or rate out of their lane, a batch at a time.
-- set_limits puts them back. Appending '' hides the status from the planner, so that it reads the rows by ctid.
CREATE FUNCTION queuety.park_oversized(from_lane queuety.lane, rules queuety.lane_rules, scopes queuety.scope[])
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE queuety.jobs SET status = 'oversized' WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM queuety.jobs WHERE status || '' = 'pending' AND ctid = ANY (ARRAY(
            SELECT tid FROM (
                SELECT tid, ROW(NULL, id, tid, place, cost_units, rate_units, uses_units, NULL)::queuety.candidate AS job
                FROM queuety.pending_jobs WHERE lane = from_lane.key AND place >= from_lane.head ORDER BY place LIMIT 2000
            ) AS oldest
            WHERE starts_with((queuety.find_lasting_refusal(scopes, rules, job)).reason, 'oversized')))
        FOR UPDATE SKIP LOCKED));
END $$;

CREATE FUNCTION queuety.report_lane(lane queuety.lane, last_served integer)
RETURNS queuety.lane_report LANGUAGE sql IMMUTABLE AS $$
    SELECT ROW(lane.key, lane.head, lane.range_number, lane.handler, last_served, NULL, NULL, false, NULL, NULL)::queuety.lane_report
$$;

CREATE FUNCTION queuety.report_lanes(
    worker bigint, lanes queuety.lane[], scopes queuety.scope[], last_served integer[], refusals queuety.refusal[],
    batch_waits double precision[], at timestamptz
) RETURNS queuety.lane_report[] LANGUAGE plpgsql AS $$
DECLARE
    v_lane queuety.lane;
    v_reports queuety.lane_report[];
    v_report queuety.lane_report;
    v_refusal queuety.refusal;
    v_scope queuety.scope;
    v_is_timed boolean[];
    v_ahead integer[];
    v_reserved_jobs bigint[];
BEGIN
    FOR k IN 1 .. cardinality(lanes) LOOP
        v_lane := lanes[k];
        v_reports[k] := queuety.report_lane(v_lane, last_served[k]);
        IF batch_waits[k] IS NOT NULL THEN
            v_reports[k].reason := 'batch';
            v_reports[k].frees_in := batch_waits[k];
        END IF;
    END LOOP;
    IF refusals IS NULL THEN
        RETURN v_reports;
    END IF;
    FOR s IN 1 .. coalesce(cardinality(scopes), 0) LOOP
        v_reserved_jobs[s] := ((scopes[s]).to_reserve).job_id;
    END LOOP;
    FOREACH v_refusal IN ARRAY refusals LOOP
        v_report := v_reports[v_refusal.lane_number];
        v_scope := scopes[v_refusal.scope_number];
        v_report.reason := v_refusal.reason;
        v_report.scope := v_scope.key;
        v_report.has_reservation := coalesce(v_refusal.job_id = ANY (v_reserved_jobs), false);
        IF cardinality(v_scope.reservations) > 1 THEN
            v_ahead[v_refusal.scope_number] := coalesce(v_ahead[v_refusal.scope_number], queuety.count_ahead(v_scope, worker));
            v_report.reservations_ahead := v_ahead[v_refusal.scope_number];
        END IF;
        IF v_refusal.reason = 'paused' AND v_scope.paused_until < 'infinity' THEN
            v_report.frees_in := date_part('epoch', v_scope.paused_until - at);
        ELSIF v_refusal.reason = 'rate' AND (v_report.has_reservation OR v_is_timed[v_refusal.scope_number] IS NULL) THEN
            -- The other lanes that this rate refuses wait behind these.
            v_is_timed[v_refusal.scope_number] := true;
            v_report.frees_in := (queuety.find_rate_wait(v_scope, v_refusal.reserved + v_refusal.needed)).seconds;
        END IF;
        v_reports[v_refusal.lane_number] := v_report;
    END LOOP;
    RETURN v_reports;
END $$;

-- What a worker has room for. `caps`, `needs` and `memory` are its own limits: the most jobs of each handler,
-- the bytes that each takes, and the bytes to share out. Each is NULL where it can't bind.
CREATE TYPE queuety.claim_request AS (
    room integer, queues text[], handlers text[], caps integer[], needs bigint[], memory bigint, takes_suspect boolean,
    waits_for_locks boolean, cursors jsonb, hint_keys text[], hint_heads bigint[]
);

CREATE TYPE queuety.claim_reply AS (
    token bigint,                   -- fences all that the claimed jobs write
    database_time double precision,
    jobs queuety.claimed_job[],
    has_more boolean,               -- another claim may find more at once
    is_blocked boolean,             -- a shared limit refused a job
    gave_way boolean,               -- another claim held a lock, so none was made
    is_deferred boolean,            -- the worker's own limits held a job back
    frees_in double precision,      -- seconds until a rate or a pause lets a job through
    cursors jsonb, served jsonb, cut text[], walk_seconds double precision, lanes integer, heads json
);

-- Claims as many jobs as the limits allow and the worker has room for.
CREATE FUNCTION queuety.claim(worker bigint, request queuety.claim_request)
RETURNS queuety.claim_reply LANGUAGE plpgsql AS $$
DECLARE
    v_token bigint := queuety.next_id('queuety.claims');
    v_began timestamptz := clock_timestamp();
    v_walk record := queuety.find_lanes(request.queues, request.cursors, request.hint_keys, request.hint_heads);
    v_lanes queuety.lane[] := v_walk.lanes;
    v_reply queuety.claim_reply := ROW(v_token, NULL, NULL, false, false, false, false, NULL, NULL, NULL, NULL,
        date_part('epoch', clock_timestamp() - v_began), cardinality(v_lanes), NULL);
    v_room integer;
BEGIN
    IF cardinality(v_lanes) = 1 THEN
        v_room := queuety.room_in_lane(v_lanes[1], request.room, array_position(request.handlers, (v_lanes[1]).handler),
            request.caps, request.needs, request.waits_for_locks);
    END IF;
    IF v_room IS NOT NULL THEN
        v_reply.jobs := queuety.take_jobs(NULL, v_lanes[1], v_room, worker, v_token, queuety.now(), false);
        v_reply.is_blocked := v_room < request.room AND cardinality(v_reply.jobs) = v_room;
    ELSIF cardinality(v_lanes) > 0 THEN
        v_reply := queuety.claim_jobs(
            v_reply, worker, v_token, request.room, request.queues IS NOT NULL, request.handlers, request.caps, request.needs,
            request.memory, request.takes_suspect, request.waits_for_locks, v_lanes, v_walk.cut);
    END IF;
    IF request.hint_keys IS NOT NULL OR v_reply.walk_seconds > 0.0004 THEN
        v_reply.heads := (SELECT json_object_agg(key, head) FROM unnest(v_lanes[:64]));
    END IF;
    v_reply.database_time := date_part('epoch', queuety.now());
    RETURN v_reply;
END $$;

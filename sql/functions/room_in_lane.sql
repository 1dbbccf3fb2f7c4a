-- A claim that sees one lane has no turns to work out. If its jobs need not be weighed either, this gives
-- how many of them can start, at most `room`. Otherwise it is NULL, and claim_jobs decides.
CREATE OR REPLACE FUNCTION queuety.room_in_lane(
    lane queuety.lane, room integer, handler integer, caps integer[], needs bigint[], is_patient boolean
) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    v_keys text[];
    v_scopes queuety.scope[];
BEGIN
    IF handler IS NULL OR lane.is_suspect OR coalesce(caps[handler], needs[handler]) IS NOT NULL THEN
        RETURN NULL;
    ELSIF lane.concurrency_limit IS NULL THEN
        IF NOT EXISTS (SELECT FROM queuety.limits) THEN
            RETURN room;
        END IF;
    END IF;
    v_keys := ARRAY['handler:' || lane.handler, coalesce('group:' || lane.concurrency_group, ''), 'queue:' || lane.queue];
    v_scopes := queuety.find_limits(v_keys, queuety.now());
    IF queuety.is_limited(v_scopes[1]) OR queuety.is_limited(v_scopes[2]) OR queuety.is_limited(v_scopes[3]) THEN
        RETURN NULL;
    ELSIF lane.concurrency_limit IS NULL THEN
        RETURN room;
    ELSIF NOT queuety.lock_scopes(v_keys[2:2], is_patient) THEN
        RETURN NULL;
    END IF;
    v_scopes := queuety.find_active(v_scopes, v_keys);
    RETURN greatest(0, least(room, lane.concurrency_limit - (v_scopes[2]).active_jobs));
END $$;

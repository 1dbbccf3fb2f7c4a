-- A claim that sees one lane has no turns to work out. If its jobs need not be weighed either, this gives
-- how many of them can start, at most `room`. Otherwise it is NULL, and claim_jobs decides.
CREATE FUNCTION queuety.room_in_lane(
    lane queuety.lane, room integer, handler integer, caps integer[], needs bigint[], is_patient boolean
) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    v_scopes queuety.scope[];
BEGIN
    IF handler IS NULL OR lane.is_suspect OR coalesce(caps[handler], needs[handler]) IS NOT NULL THEN
        RETURN NULL;
    END IF;
    IF EXISTS (SELECT FROM queuety.limits) THEN
        v_scopes := queuety.find_limits(
            ARRAY['handler:' || lane.handler, coalesce('group:' || lane.concurrency_group, ''), 'queue:' || lane.queue],
            queuety.now());
        IF queuety.is_limited(v_scopes[1]) OR queuety.is_limited(v_scopes[2]) OR queuety.is_limited(v_scopes[3]) THEN
            RETURN NULL;
        END IF;
    END IF;
    IF lane.concurrency_limit IS NULL THEN
        RETURN room;
    ELSIF NOT queuety.lock_scopes(ARRAY['group:' || lane.concurrency_group], is_patient) THEN
        RETURN NULL;
    END IF;
    RETURN greatest(0, least(room, lane.concurrency_limit - (
        SELECT count(*) FROM queuety.active_jobs WHERE concurrency_group = lane.concurrency_group)));
END $$;

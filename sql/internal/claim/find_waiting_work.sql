-- For a pool: whether some job passes the shared checks, and waits only because every worker is out of
-- slots or of its own memory. Lanes too many for one call are gone through from `next_cursors` on.
CREATE FUNCTION queuety.find_waiting_work(
    queues text[], handlers text[], cursors jsonb, OUT is_found boolean, OUT next_cursors jsonb
) LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_until timestamptz := clock_timestamp() + interval '20 milliseconds';
    v_lanes queuety.lane[];
    v_cut text[];
    v_lane queuety.lane;
BEGIN
    next_cursors := cursors;
    LOOP
        SELECT * INTO v_lanes, v_cut FROM queuety.find_lanes(queues, next_cursors, NULL, NULL);
        is_found := EXISTS (
            SELECT FROM unnest(v_lanes) AS l, LATERAL (
                SELECT id FROM queuety.pending_jobs WHERE lane = l.key AND place >= l.head ORDER BY place LIMIT 1
            ) AS head, queuety.explain_job(head.id) AS why
            WHERE l.handler = ANY (handlers) AND why.reason IN ('no_slot', 'memory'));
        EXIT WHEN is_found;
        IF v_cut IS NULL THEN
            next_cursors := '{}';
            RETURN;
        END IF;
        FOREACH v_lane IN ARRAY v_lanes LOOP
            CONTINUE WHEN queuety.band(v_lane) <> ALL (v_cut);
            next_cursors := next_cursors || jsonb_build_object(queuety.band(v_lane), queuety.group_end(v_lane));
        END LOOP;
        IF '' = ANY (v_cut) THEN
            next_cursors := next_cursors || jsonb_build_object('', v_lane.queue || E'\x02');
        END IF;
        EXIT WHEN clock_timestamp() > v_until;
    END LOOP;
END $$;

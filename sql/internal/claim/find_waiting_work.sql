-- For a pool: whether some job passes the shared checks, and waits only because every worker is out of slots or of
-- its own memory. With more lanes than one call has time for, the next call is to go on from `next_key`.
CREATE FUNCTION queuety.find_waiting_work(
    queues text[], handlers text[], from_key text, OUT is_found boolean, OUT next_key text
) LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_until timestamptz := clock_timestamp() + interval '20 milliseconds';
    v_ranges queuety.lane_range[];
    v_found record;
BEGIN
    next_key := from_key;
    LOOP
        v_ranges := CASE WHEN queues IS NULL THEN ARRAY[queuety.range_from(greatest(next_key COLLATE "C", E'\x02'))] ELSE ARRAY(
            SELECT ROW(greatest(r.first_key, next_key), r.end_key, 0)::queuety.lane_range
            FROM unnest(queues) AS queue, queuety.range_under(queue) AS r ORDER BY r.first_key) END;
        v_found := queuety.find_lanes(v_ranges, 64);
        is_found := EXISTS (
            SELECT FROM unnest(v_found.lanes) AS l, LATERAL (
                SELECT id FROM queuety.pending_jobs WHERE lane = l.key AND place >= l.head ORDER BY place LIMIT 1
            ) AS head, queuety.explain_job(head.id) AS why
            WHERE l.handler = ANY (handlers) AND why.reason IN ('no_slot', 'memory'));
        EXIT WHEN is_found;
        next_key := v_found.stop_key;
        EXIT WHEN next_key IS NULL OR clock_timestamp() > v_until;
    END LOOP;
END $$;

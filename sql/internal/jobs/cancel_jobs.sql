-- Cancels those of the jobs that are unfinished, and returns how many. One that is processing is only
-- marked: it holds its units until its worker says that the handler has stopped. A permit is its caller's to end.
CREATE FUNCTION queuety.cancel_jobs(ids bigint[], reason text)
RETURNS integer LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_waiting bigint[];
    v_running bigint[];
BEGIN
    SELECT array_agg(id) FILTER (WHERE status <> 'processing'), array_agg(id) FILTER (WHERE status = 'processing')
    INTO v_waiting, v_running
    FROM (SELECT id, status FROM queuety.jobs WHERE id = ANY (ids) AND stop_reason IS NULL AND handler <> '(permit)' ORDER BY id FOR UPDATE) AS locked;

    IF v_waiting IS NOT NULL THEN
        PERFORM queuety.finish_jobs(v_waiting, NULL, '{cancelled}', NULL, ARRAY[reason], NULL);
    END IF;
    IF v_running IS NOT NULL THEN
        UPDATE queuety.jobs SET stop_reason = reason WHERE id = ANY (v_running);
        PERFORM queuety.notify_due(0), queuety.notify_waiters('jobs', v_running[1], v_running[cardinality(v_running)]);
    END IF;
    RETURN coalesce(cardinality(v_waiting), 0) + coalesce(cardinality(v_running), 0);
END $$;

-- Appends chunks, and returns the jobs whose claim was gone. A stream is locked from before its ids
-- are drawn until commit, so they become visible in order and a reader can resume after any of them.
CREATE FUNCTION queuety.emit_chunks(job_ids bigint[], claims bigint[], data text[])
RETURNS bigint[] LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    v_chunks queuety.chunks[];
BEGIN
    v_chunks := ARRAY(
        SELECT ROW(coalesce((SELECT coalesce(root_id, id) FROM queuety.runs WHERE id = j.run_id), j.id),
            0, j.id, j.run_id, j.step_name, j.index, j.attempts, given.data)::queuety.chunks
        FROM unnest(job_ids, claims, data) WITH ORDINALITY AS given (job_id, claim, data, k),
            LATERAL (SELECT * FROM queuety.jobs WHERE id = given.job_id OFFSET 0) AS j
        WHERE j.claim = given.claim AND j.stop_reason IS NULL ORDER BY k);
    PERFORM queuety.lock_buckets('streams', ARRAY(SELECT stream_id::text FROM unnest(v_chunks)));
    INSERT INTO queuety.chunks (stream_id, job_id, run_id, step_name, index, attempt, data)
    SELECT c.stream_id, c.job_id, c.run_id, c.step_name, c.index, c.attempt, c.data FROM unnest(v_chunks) AS c;
    PERFORM queuety.notify_waiters('streams', stream_id, stream_id) FROM unnest(v_chunks) GROUP BY stream_id;
    RETURN ARRAY(SELECT unnest(job_ids) EXCEPT SELECT job_id FROM unnest(v_chunks));
END $$;

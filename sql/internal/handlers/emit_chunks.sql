-- The next chunks of one attempt. `number` is how many it has emitted before these. `is_resent` means that the
-- connection was lost while some of them were being stored.
CREATE TYPE queuety.emission AS (
    job_id bigint, claim bigint, number bigint, data text[], is_resent boolean,
    -- Only a step of a durable function has these. Its numbers begin at a multiple of 2^32 that no other step has.
    step_name text, attempt integer
);

-- What the chunks of one emission share.
CREATE TYPE queuety.chunk_source AS (stream_id bigint, run_id bigint, step_name text, index integer, attempt integer);

-- Appends chunks, and returns for each emission whether its claim still held. A stream is locked from before its
-- ids are drawn until commit, so they become visible in order and a reader can resume after any of them.
CREATE FUNCTION queuety.emit_chunks(emissions jsonb)
RETURNS boolean[] LANGUAGE plpgsql AS $$
DECLARE
    v_emissions queuety.emission[] := ARRAY(SELECT jsonb_populate_recordset(NULL::queuety.emission, emissions));
    v_sources queuety.chunk_source[];
    v_streams bigint[];
BEGIN
    -- An emission whose claim is gone has no source.
    v_sources := ARRAY(
        SELECT (
            SELECT ROW(coalesce((SELECT coalesce(root_id, id) FROM queuety.runs WHERE id = j.run_id), j.job_id),
                j.run_id, coalesce(e.step_name, j.step_name), j.index, coalesce(e.attempt, j.attempts))::queuety.chunk_source
            FROM queuety.live_claims AS j WHERE j.job_id = e.job_id AND j.claim = e.claim)
        FROM unnest(v_emissions) AS e);
    v_streams := ARRAY(SELECT DISTINCT stream_id FROM unnest(v_sources) WHERE stream_id IS NOT NULL);
    PERFORM queuety.lock_buckets('streams', v_streams::text[]);

    PERFORM queuety.make_ids_safe();
    INSERT INTO queuety.chunks (id, stream_id, job_id, run_id, step_name, index, attempt, claim, number, data)
    SELECT nextval('queuety.chunk_ids'), (s).stream_id, (e).job_id, (s).run_id, (s).step_name, (s).index, (s).attempt,
        (e).claim, (e).number + c.k - 1, c.data
    FROM (
        -- OFFSET 0 has the search for what was stored made once for an emission, not once for each chunk.
        SELECT e, s, CASE WHEN (e).is_resent THEN (
            SELECT number FROM queuety.chunks
            WHERE stream_id = (s).stream_id AND job_id = (e).job_id AND claim = (e).claim
                AND number >> 32 = (e).number >> 32
            ORDER BY id DESC LIMIT 1
        ) END AS last_stored
        FROM (SELECT unnest(v_emissions) AS e, unnest(v_sources) AS s) AS paired WHERE (s).stream_id IS NOT NULL OFFSET 0
    ) AS held, unnest((e).data) WITH ORDINALITY AS c (data, k)
    WHERE last_stored IS NULL OR (e).number + c.k - 1 > last_stored;
    PERFORM queuety.notify_waiters('streams', id, id) FROM unnest(v_streams) AS id;
    RETURN ARRAY(SELECT stream_id IS NOT NULL FROM unnest(v_sources));
END $$;

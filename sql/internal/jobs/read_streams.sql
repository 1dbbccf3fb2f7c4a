-- A stream holds the chunks of a whole tree of runs, under the root's id, or those of one job that belongs to no run,
-- under the job's id. A job and a run can have the same id. Only a run's chunks have a run_id.
--
-- These functions turn sequential scans off, because a connection may have planned them while the tables were small.

-- Whether the job or run that a reader follows has ended, or NULL if it doesn't exist. The scope is 'job', 'run' (that
-- run alone), 'tree' (a root and all below it) or 'subtree' (another run and all below it).
CREATE FUNCTION queuety.is_stream_over(scope text, owner bigint)
RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN scope <> 'job' THEN (SELECT finished_at IS NOT NULL FROM queuety.runs WHERE id = owner)
        ELSE (SELECT status IN ('completed', 'buried', 'cancelled') FROM queuety.job_status WHERE id = owner) END
$$;

-- The next page of a reader's chunks. It ends with the chunk that brings it to max_bytes, or after max_chunks.
-- There is always a row, with no id if there is no chunk. The function is STABLE, so it reads everything from one
-- snapshot, and a stream that is over has no chunk still to come.
CREATE FUNCTION queuety.read_chunks(
    scope text, owner bigint, stream bigint, after_id bigint, max_chunks integer, max_bytes bigint)
RETURNS TABLE (
    is_over boolean, newest_id bigint, is_full boolean,
    id bigint, run_id bigint, step_name text, index integer, attempt integer, data text, job_id bigint)
LANGUAGE plpgsql STABLE SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY
    WITH RECURSIVE below AS (
        SELECT owner AS id
        UNION ALL SELECT child.id FROM queuety.runs AS child JOIN below ON child.parent_id = below.id
    ), candidates AS (
        (SELECT * FROM queuety.chunks WHERE scope = 'run' AND run_id = owner AND id > after_id ORDER BY id LIMIT max_chunks)
        UNION ALL
        (SELECT * FROM queuety.chunks WHERE scope <> 'run' AND stream_id = stream AND id > after_id
            AND CASE scope WHEN 'job' THEN run_id IS NULL WHEN 'tree' THEN run_id IS NOT NULL
                ELSE run_id IN (SELECT id FROM below) END
        ORDER BY id LIMIT max_chunks)
    ), measured AS (
        -- octet_length() takes a large value's size from its header, without reading the value.
        SELECT *, sum(octet_length(data)) OVER so_far AS bytes, row_number() OVER so_far AS place
        FROM candidates WINDOW so_far AS (ORDER BY id)
    ), state AS MATERIALIZED (
        SELECT queuety.is_stream_over(scope, owner) AS is_over,
            (SELECT max(id) FROM queuety.chunks WHERE stream_id = stream) AS newest_id
    )
    SELECT state.is_over, state.newest_id, coalesce(c.bytes >= max_bytes OR c.place = max_chunks, false),
        c.id, c.run_id, c.step_name, c.index, c.attempt, c.data, c.job_id
    FROM state LEFT JOIN measured AS c ON c.bytes - octet_length(c.data) < max_bytes ORDER BY c.id;
END $$;

-- The places, from 1, of the waiting readers that should read again: their stream has a chunk newer than the newest
-- that they saw, or what they follow has ended or is gone.
CREATE FUNCTION queuety.find_changed_streams(scopes text[], owners bigint[], streams bigint[], newest_ids bigint[])
RETURNS TABLE (place bigint)
LANGUAGE plpgsql STABLE SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN QUERY SELECT reader.place
    FROM unnest(scopes, owners, streams, newest_ids) WITH ORDINALITY AS reader (scope, owner, stream, newest_id, place)
    -- OFFSET 0 keeps each subquery a lookup by index, where the planner would rather hash a whole table.
    WHERE EXISTS (SELECT FROM queuety.chunks WHERE stream_id = reader.stream AND id > coalesce(reader.newest_id, 0) OFFSET 0)
        OR CASE WHEN reader.scope = 'job'
            THEN NOT EXISTS (SELECT FROM queuety.jobs WHERE id = reader.owner AND stop_reason IS NULL OFFSET 0)
            ELSE NOT EXISTS (SELECT FROM queuety.runs WHERE id = reader.owner AND finished_at IS NULL OFFSET 0) END;
END $$;

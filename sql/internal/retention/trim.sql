-- A machine, or a workflow that loops, can live for years. These functions delete the old part of its past.

-- Walks the runs in the order of their ids, until it reaches those made since `before`. Returns the unfinished ones
-- that have a history entry from before then, with at least `kept_entries` after it. A replay needs all the history of a
-- durable function, but none of its finished jobs, so those with old jobs are returned apart.
-- Appending '' hides the status from the planner, so that it finds the rows by their run and not by another index.
CREATE FUNCTION queuety.find_long_histories(
    before timestamptz, kept_entries integer, last_seen bigint, OUT run_ids bigint[], OUT function_ids bigint[],
    OUT last_id bigint
) LANGUAGE plpgsql STABLE SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    SELECT CASE WHEN min(created_at) < before THEN max(id) END,
        array_agg(id) FILTER (WHERE CASE WHEN finished_at IS NULL AND created_at < before AND NOT progress::jsonb ? 'body' THEN (
            -- It looks at the tenth entry, so that a slow run is not rewritten for each single entry that expires.
            SELECT at < before AND position <= (progress::jsonb ->> 'entries')::integer - kept_entries
            FROM queuety.history WHERE run_id = page.id ORDER BY position OFFSET 9 LIMIT 1) END),
        array_agg(id) FILTER (WHERE CASE WHEN finished_at IS NULL AND created_at < before AND progress::jsonb ? 'body' THEN (
            SELECT f.finished_at < before FROM queuety.finished_jobs AS f
            WHERE run_id = page.id AND status || '' <> 'buried' ORDER BY epoch LIMIT 1) END)
    INTO last_id, run_ids, function_ids
    FROM (SELECT id, created_at, finished_at, progress FROM queuety.runs WHERE id > last_seen ORDER BY id LIMIT 1000) AS page;
END $$;

-- The oldest entries that can go, up to 1,000 or about 16 MB. The last transition always stays, for fork().
CREATE FUNCTION queuety.read_old_entries(run bigint, before timestamptz, last_position integer)
RETURNS SETOF queuety.history LANGUAGE plpgsql STABLE SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_entry queuety.history;
    v_bytes bigint := 0;
BEGIN
    last_position := least(last_position, coalesce((SELECT position FROM queuety.last_transition(run)), 0) - 1);
    FOR v_entry IN
        SELECT * FROM queuety.history WHERE run_id = run AND position <= last_position AND kind <> 'forked'
        ORDER BY position LIMIT 1000
    LOOP
        EXIT WHEN v_entry.at >= before OR v_bytes > 16000000;
        RETURN NEXT v_entry;
        IF v_entry.kind <> 'trimmed' THEN
            v_bytes := v_bytes + coalesce(octet_length(v_entry.patch), 0) + coalesce(octet_length(v_entry.changes), 0);
        END IF;
    END LOOP;
END $$;

-- Replaces a run's history up to `last_position` by one entry of the kind 'trimmed', which holds the whole `state` at
-- that point. A fork keeps its first entry, which says where it began. The signals that were used by then go
-- too, but an idempotency key stays until `keys_before`.
CREATE FUNCTION queuety.trim_history(run bigint, last_position integer, state text, keys_before timestamptz)
RETURNS void LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    v_until timestamptz;
BEGIN
    UPDATE queuety.history SET kind = 'trimmed', detail = 'Retention has deleted the entries up to here.',
        patch = state, changes = NULL, forgotten = NULL, resume = NULL, refused_output = NULL
    WHERE run_id = run AND position = last_position RETURNING at INTO v_until;
    IF NOT FOUND THEN
        RETURN;  -- Another worker has trimmed further.
    END IF;
    DELETE FROM queuety.history WHERE run_id = run AND position < last_position AND kind <> 'forked';
    DELETE FROM queuety.signals WHERE run_id = run AND is_consumed AND at <= v_until AND (idempotency_key IS NULL OR at < keys_before);
    UPDATE queuety.signals SET payload = 'null' WHERE run_id = run AND is_consumed AND at <= v_until AND payload <> 'null';
END $$;

-- Deletes a batch of the jobs that ended in the trimmed part of a run's history. They all belong to steps that the
-- run has left. A buried one stays until `failed_before`. Returns whether more are left.
CREATE FUNCTION queuety.trim_jobs(run bigint, until timestamptz, failed_before timestamptz)
RETURNS boolean LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    -- The epoch, not the time, tells which step a job belongs to, since the clock can step.
    v_step_began integer := (
        SELECT coalesce((p #>> '{body, calls}')::integer + 1, (p #>> '{tally, since}')::integer, (p ->> 'epoch')::integer)
        FROM queuety.runs, LATERAL (SELECT progress::jsonb AS p) AS parsed WHERE id = run);
    v_jobs bigint[] := ARRAY(
        SELECT id FROM queuety.finished_jobs
        WHERE run_id = run AND epoch < v_step_began AND finished_at <= until AND (status <> 'buried' OR finished_at < failed_before)
        LIMIT 2000);
BEGIN
    DELETE FROM queuety.chunks WHERE run_id = run AND job_id IN (SELECT unnest(v_jobs));
    RETURN queuety.delete_jobs(v_jobs) = 2000;
END $$;

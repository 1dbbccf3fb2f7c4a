-- What a move needs beyond its run's row: Needs in engine/run.py.
CREATE TYPE queuety.run_needs AS (
    state boolean, signal_key text, signals integer, branches_since integer, awaited boolean, earlier_child bigint,
    calls integer[]
);

-- Loads runs for their next moves, all in one snapshot. `requests` is a list of LoadRequest (storage/planner.py).
-- A row is a Run, and its `facts` are Facts (engine/run.py). A large state comes only if it is asked for.
--
-- The plans are pinned as in commit_alone. Each OFFSET 0 keeps its subquery from being turned into a join or a
-- hashed set, so that it stays one index lookup for each run.
CREATE FUNCTION queuety.load_runs(requests text)
RETURNS TABLE (
    id bigint, revision bigint, definition text, progress text, state text, trees bigint[], state_bytes integer,
    facts text
) LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off
SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_column
DECLARE
    v_now timestamptz := queuety.now();
BEGIN
    RETURN QUERY
    SELECT r.id, r.revision, r.definition COLLATE "default", r.progress,
        CASE WHEN (q.needs).state OR octet_length(coalesce(r.state, r.initial_state)) <= 16384 THEN coalesce(r.state, r.initial_state) END,
        r.trees, octet_length(coalesce(r.state, r.initial_state)),
        json_build_object(
            'is_due', coalesce(r.wake_at <= v_now, false),
            'is_overdue', coalesce(r.deadline_at <= v_now, false),
            'trace', r.trace, 'account', r.account, 'tags', r.tags,
            'inbox', (
                SELECT json_agg(message) FROM (
                    SELECT id, kind, epoch, other_id, other_status FROM queuety.inbox WHERE run_id = r.id ORDER BY inbox.id LIMIT 5000
                ) AS message),
            'trees', CASE WHEN r.trees IS NOT NULL THEN (
                SELECT json_agg(t ORDER BY t.id) FROM queuety.trees AS t WHERE t.id = ANY (r.trees)) END,
            'live_claims', CASE WHEN q.job_ids IS NOT NULL THEN (
                SELECT coalesce(json_object_agg(j.id, j.claim) FILTER (WHERE j.claim IS NOT NULL AND j.stop_reason IS NULL), '{}')
                FROM queuety.jobs AS j WHERE j.id = ANY (q.job_ids)) END,
            'has_signal_key', CASE WHEN (q.needs).signal_key IS NOT NULL THEN EXISTS (
                SELECT FROM queuety.signals AS s WHERE s.run_id = r.id AND s.idempotency_key = (q.needs).signal_key OFFSET 0) END,
            'signals', CASE WHEN (q.needs).signals IS NOT NULL THEN (
                SELECT coalesce(json_agg(signal), '[]') FROM (
                    SELECT number, name, payload FROM queuety.signals
                    WHERE run_id = r.id AND NOT is_consumed ORDER BY number LIMIT (q.needs).signals
                ) AS signal) END,
            'branches', CASE WHEN (q.needs).branches_since IS NOT NULL THEN queuety.finished_branches(r.id, (q.needs).branches_since) END,
            -- A run_workflow step always reads its child's result, so that saves it a second load.
            'awaited', CASE WHEN (q.needs).awaited OR r.status = 'waiting_for_workflows' AND r.progress::jsonb ? 'child'
                THEN queuety.ended_awaited_runs(r.id) END,
            'earlier_children', CASE WHEN (q.needs).earlier_child IS NOT NULL THEN queuety.earlier_children((q.needs).earlier_child) END,
            'calls', CASE WHEN (q.needs).calls IS NOT NULL THEN queuety.running_calls(r.id, (q.needs).calls) END
        )::text
    FROM json_to_recordset(requests::json) AS q (id bigint, job_ids bigint[], needs queuety.run_needs),
        LATERAL (SELECT * FROM queuety.runs WHERE runs.id = q.id OFFSET 0) AS r;
END $$;

-- A list of FinishedBranch. Being STABLE, it reads from its caller's snapshot.
CREATE FUNCTION queuety.finished_branches(run bigint, since_epoch integer)
RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    -- Appending '' hides `status` from the planner, which must use the index on the run, not that on statuses.
    RETURN (
        SELECT coalesce(json_agg(branch), '[]') FROM (
            SELECT index, epoch, CASE WHEN status = 'completed' THEN coalesce(result, 'null') END AS output, error
            FROM queuety.finished_jobs
            WHERE run_id = run AND epoch >= since_epoch AND index IS NOT NULL AND status || '' <> 'cancelled'
        ) AS branch);
END $$;

-- A list of AwaitedRun. Results of more than 256 MiB in all can't fit any state, so those are not sent.
CREATE FUNCTION queuety.ended_awaited_runs(waiter bigint)
RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT coalesce(json_agg(awaited), '[]') FROM (
            SELECT ended.id, ended.status, error, exceeded,
                CASE WHEN sum(octet_length(result)) OVER () <= 268435456 THEN result END AS result
            FROM queuety.waits AS w, LATERAL (
                SELECT id, status, error, CASE WHEN status = 'failed' THEN progress::json -> 'exceeded' END AS exceeded,
                    CASE WHEN status = 'completed' THEN coalesce(result, state, initial_state) END AS result
                FROM queuety.runs WHERE id = w.run_id AND finished_at IS NOT NULL OFFSET 0
            ) AS ended WHERE w.waiter_id = waiter
        ) AS awaited);
END $$;

-- A list with one EarlierChild, or with none if that run has been deleted.
CREATE FUNCTION queuety.earlier_children(child bigint)
RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT coalesce(json_agg(earlier), '[]') FROM (
            SELECT id, status, progress::jsonb ? 'has_undone' AS has_undone, progress::jsonb -> 'limits' AS limits
            FROM queuety.runs WHERE id = child
        ) AS earlier);
END $$;

-- Runs as their next moves need them, each with the facts that its request asks for, in one snapshot.
-- A large state comes only on request.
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
        CASE WHEN q.state OR octet_length(coalesce(r.state, r.initial_state)) <= 16384 THEN coalesce(r.state, r.initial_state) END,
        r.trees, octet_length(coalesce(r.state, r.initial_state)),
        json_build_object(
            'is_due', coalesce(r.wake_at <= v_now, false),
            'is_overdue', coalesce(r.deadline_at <= v_now, false),
            'trace', r.trace,
            'inbox', (
                SELECT json_agg(json_build_array(i.id, i.kind, i.epoch, i.other_id, i.other_status))
                FROM (SELECT * FROM queuety.inbox WHERE run_id = r.id ORDER BY inbox.id LIMIT 5000) AS i),
            'trees', CASE WHEN r.trees IS NOT NULL THEN (
                SELECT json_agg(t ORDER BY t.id) FROM queuety.trees AS t WHERE t.id = ANY (r.trees)) END,
            'live_claims', CASE WHEN q.jobs IS NOT NULL THEN (
                SELECT coalesce(json_object_agg(j.id, j.claim) FILTER (WHERE j.claim IS NOT NULL AND j.stop_reason IS NULL), '{}')
                FROM queuety.jobs AS j WHERE j.id = ANY (q.jobs)) END,
            'has_key', CASE WHEN q.key IS NOT NULL THEN EXISTS (
                SELECT FROM queuety.signals AS s WHERE s.run_id = r.id AND s.idempotency_key = q.key OFFSET 0) END,
            'signals', CASE WHEN q.signals IS NOT NULL THEN (
                SELECT coalesce(json_agg(json_build_array(s.number, s.name, s.payload)), '[]') FROM (
                    SELECT * FROM queuety.signals WHERE run_id = r.id AND NOT is_consumed ORDER BY number LIMIT q.signals
                ) AS s) END,
            'branches', CASE WHEN q.branches_since IS NOT NULL THEN (
                SELECT coalesce(json_agg(json_build_array(f.index, f.epoch, f.status = 'completed', coalesce(f.result, f.error, 'null'))), '[]')
                FROM queuety.finished_jobs AS f
                WHERE f.run_id = r.id AND f.epoch >= q.branches_since AND f.index IS NOT NULL AND f.status || '' <> 'cancelled') END,
            'awaited', CASE WHEN q.awaited THEN (
                -- Past 256 MiB the results can't fit any state, so they are not sent.
                SELECT coalesce(json_agg(json_build_array(a.id, a.status, a.error, CASE WHEN a.bytes <= 268435456 THEN a.result END)), '[]')
                FROM (
                    SELECT c.*, sum(octet_length(c.result)) OVER () AS bytes FROM queuety.waits AS w, LATERAL (
                        SELECT id, status, error, CASE WHEN status = 'completed' THEN coalesce(result, state, initial_state) END AS result
                        FROM queuety.runs WHERE id = w.run_id AND finished_at IS NOT NULL OFFSET 0
                    ) AS c WHERE w.waiter_id = r.id
                ) AS a) END
        )::text
    FROM json_to_recordset(requests::json) AS q (
        id bigint, state boolean, jobs bigint[], key text, signals integer, branches_since integer, awaited boolean),
        LATERAL (SELECT * FROM queuety.runs WHERE runs.id = q.id OFFSET 0) AS r;
END $$;

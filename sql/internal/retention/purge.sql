-- Removes finished jobs with all that they stored, and returns how many.
CREATE FUNCTION queuety.delete_jobs(ids bigint[])
RETURNS integer LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    v_lone bigint[];
BEGIN
    WITH gone AS (DELETE FROM queuety.finished_jobs WHERE id = ANY (ids) RETURNING id, run_id)
    SELECT array_agg(id), array_agg(id) FILTER (WHERE run_id IS NULL) INTO ids, v_lone FROM gone;
    DELETE FROM queuety.attachments WHERE owner_id = ANY (ids) AND kind <> 'run_artifact';
    DELETE FROM queuety.chunks WHERE stream_id = ANY (v_lone) AND run_id IS NULL;
    RETURN coalesce(cardinality(ids), 0);
END $$;

-- Whether a plain job that belongs to the run is unfinished, or buried and so may be retried. It needs the run's limits.
CREATE FUNCTION queuety.has_live_jobs(run bigint)
RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT EXISTS (SELECT FROM queuety.jobs WHERE parent_run_id = run)
        OR EXISTS (SELECT FROM queuety.finished_jobs WHERE parent_run_id = run AND status = 'buried')
$$;

-- Whether an ended run must stay: a run waits for it, one of its handlers is still stopping, its parent
-- can still come back for its result, or it leads to a run that is unfinished or may be retried.
--
-- The walk stops after 8 levels, since a run that dispatches itself makes a chain without end. What may
-- lie deeper keeps every link below a run that stays, but not the top, so such a chain loses its old end.
CREATE FUNCTION queuety.is_needed(run bigint, parent bigint, root bigint)
RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM queuety.waits WHERE run_id = run)
        OR EXISTS (SELECT FROM queuety.jobs WHERE run_id = run)
        OR queuety.has_live_jobs(run)
        OR EXISTS (SELECT FROM queuety.runs WHERE id = parent AND status NOT IN ('completed', 'cancelled'))
        OR EXISTS (SELECT FROM queuety.runs WHERE id = root AND finished_at IS NULL)
        OR EXISTS (
            WITH RECURSIVE below AS (
                SELECT run AS id, 0 AS depth, false AS is_live, false AS is_failed
                UNION ALL
                SELECT child.id, depth + 1, child.finished_at IS NULL OR queuety.has_live_jobs(child.id),
                    child.status = 'failed' FROM below, LATERAL (
                    SELECT id, finished_at, status FROM queuety.runs WHERE parent_id = below.id OFFSET 0
                ) AS child WHERE depth < 8
            )
            SELECT FROM below WHERE is_live OR EXISTS (SELECT FROM queuety.runs WHERE id = parent)
                AND (depth = 8 OR is_failed AND (SELECT status FROM queuety.runs WHERE id = run) <> 'failed'));
END $$;

-- Removes those of the ended runs that nothing needs, from the top of each tree down, and returns how many.
CREATE FUNCTION queuety.delete_unneeded_runs(ids bigint[])
RETURNS integer LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    v_run record;
    v_going bigint[] := '{}';
BEGIN
    -- Not by id: a run that starts children as it is dispatched draws theirs first.
    FOR v_run IN
        SELECT id, parent_id, root_id FROM queuety.runs WHERE id = ANY (ids) ORDER BY created_at, parent_id NULLS FIRST
    LOOP
        CONTINUE WHEN queuety.is_needed(
            v_run.id, CASE WHEN v_run.parent_id <> ALL (v_going) THEN v_run.parent_id END, v_run.root_id);
        v_going := v_going || ARRAY(
            SELECT id FROM queuety.runs WHERE id = v_run.id AND finished_at IS NOT NULL FOR UPDATE SKIP LOCKED);
    END LOOP;
    RETURN queuety.delete_runs(v_going);
END $$;

-- Removes those of the runs that have ended, with all that they stored but their idempotency keys.
CREATE FUNCTION queuety.delete_runs(ids bigint[])
RETURNS integer LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    v_roots bigint[];
BEGIN
    WITH gone AS (
        DELETE FROM queuety.runs WHERE id = ANY (ARRAY(
            SELECT id FROM queuety.runs WHERE id = ANY (ids) AND finished_at IS NOT NULL FOR UPDATE SKIP LOCKED))
        RETURNING id, root_id
    )
    SELECT array_agg(id), array_agg(DISTINCT coalesce(root_id, id)) INTO ids, v_roots FROM gone;
    PERFORM queuety.delete_jobs(ARRAY(SELECT id FROM queuety.finished_jobs WHERE run_id = ANY (ids)));
    DELETE FROM queuety.meters WHERE id = ANY (ids);
    DELETE FROM queuety.history WHERE run_id = ANY (ids);
    DELETE FROM queuety.signals WHERE run_id = ANY (ids);
    DELETE FROM queuety.inbox WHERE run_id = ANY (ids);
    DELETE FROM queuety.chunks WHERE run_id = ANY (ids);
    DELETE FROM queuety.attachments WHERE owner_id = ANY (ids) AND kind = 'run_artifact';
    -- A tree's counters stay while any of its runs does, since a failed one may be retried.
    WITH felled AS (
        DELETE FROM queuety.trees AS t WHERE root_id = ANY (v_roots)
            AND NOT EXISTS (SELECT FROM queuety.runs WHERE root_id = t.root_id)
            AND NOT EXISTS (SELECT FROM queuety.runs WHERE id = t.root_id)
        RETURNING id
    )
    DELETE FROM queuety.meters WHERE id = ANY (ARRAY(SELECT id FROM felled));
    RETURN coalesce(cardinality(ids), 0);
END $$;

-- One small batch of retention. Runs are looked at from `after` on, so that those that must stay are
-- not read again for every batch. Returns where to go on, or NULL when nothing is left.
CREATE FUNCTION queuety.purge_expired(keep interval, after timestamptz, after_id bigint, OUT at timestamptz, OUT id bigint)
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
#variable_conflict use_column
DECLARE
    v_now timestamptz := queuety.now();
    v_expired bigint[];
    v_jobs integer;
    v_starts integer;
BEGIN
    IF NOT pg_try_advisory_xact_lock(hashtext('queuety.retention'), 0) THEN
        RETURN;
    END IF;
    DELETE FROM queuety.rate_spans WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM queuety.rate_spans WHERE expires_at < (SELECT queuety.steady_now()) LIMIT 5000 FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS v_starts = ROW_COUNT;
    DELETE FROM queuety.reservations WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM queuety.reservations WHERE expires_at < v_now - interval '1 minute' FOR UPDATE SKIP LOCKED));
    DELETE FROM queuety.handler_minutes WHERE minute < v_now - interval '7 days';
    DELETE FROM queuety.limits WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM queuety.limits
        WHERE paused_until < v_now AND num_nonnulls(declared_budget, live_budget, declared_rates, live_rates) = 0
        FOR UPDATE SKIP LOCKED));

    v_jobs := queuety.delete_jobs(ARRAY(
        SELECT f.id FROM queuety.finished_jobs AS f
        WHERE status = 'completed' AND run_id IS NULL AND finished_at < v_now - keep
            AND NOT EXISTS (SELECT FROM queuety.jobs AS j WHERE j.after_id = f.id OFFSET 0)
        ORDER BY finished_at LIMIT 2000));

    SELECT array_agg(r.id) FILTER (WHERE r.status = 'completed'), (array_agg(r.finished_at))[200], (array_agg(r.id))[200]
    INTO v_expired, purge_expired.at, purge_expired.id
    FROM (
        SELECT runs.id, status, finished_at FROM queuety.runs
        WHERE finished_at >= after AND finished_at < v_now - keep AND (finished_at, runs.id) > (after, purge_expired.after_id)
        ORDER BY finished_at, runs.id LIMIT 200
    ) AS r;
    PERFORM queuety.delete_unneeded_runs(v_expired);
    IF purge_expired.at IS NULL AND (v_jobs = 2000 OR v_starts = 5000) THEN
        purge_expired.at := v_now;
        purge_expired.id := 0;
    END IF;
END $$;

-- A move that only adds one step's result to a record: RecordedStep in worker/durable/recorder.py.
CREATE TYPE queuety.recorded_step AS (
    run_id bigint, revision bigint, job_id bigint, claim bigint, progress text, waits_for text,
    "position" integer, transition integer, step_name text, resume text, value text, fact text
);

-- Commits such moves, and returns their runs. One is left out for the reasons for which commit_moves refuses
-- a move, and also if its job is locked, as it is while it is being taken back. The plans are pinned as in
-- commit_alone.
-- OFFSET 0 keeps the planner from making the check of claims a join, so each is one lookup by id.
CREATE FUNCTION queuety.record_steps(steps queuety.recorded_step[])
RETURNS bigint[] LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off
SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    v_now timestamptz := queuety.now();
    v_run_ids bigint[];
BEGIN
    -- The row is found by its ctid, so that no plan can begin with the runs and search the steps for each.
    WITH moved AS (
        UPDATE queuety.runs AS r
        SET revision = r.revision + 1, updated_at = v_now, progress = s.progress, step_name = s.waits_for
        FROM unnest(steps) AS s
        WHERE r.ctid = (
            SELECT ctid FROM queuety.runs WHERE id = s.run_id AND revision = s.revision AND (deadline_at <= v_now) IS NOT TRUE
                AND EXISTS (SELECT FROM queuety.live_claims WHERE job_id = s.job_id AND claim = s.claim FOR SHARE SKIP LOCKED OFFSET 0)
            FOR NO KEY UPDATE SKIP LOCKED)
        RETURNING s.*
    ), recorded AS (
        INSERT INTO queuety.history (run_id, at, position, transition, kind, step_name, resume, patch, fact)
        SELECT run_id, v_now, position, transition, 'transition', step_name, resume, value, fact FROM moved
        RETURNING run_id
    )
    SELECT array_agg(run_id) INTO v_run_ids FROM recorded;
    RETURN v_run_ids;
END $$;

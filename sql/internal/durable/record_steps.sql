-- An entry of a record, from a move that does no more than add some and set the run's timer: RecordedStep in
-- worker/durable/recorder.py. `move` numbers the moves. Only the first entry of each has the fields up to `wake_in`.
CREATE TYPE queuety.recorded_step AS (
    move integer, run_id bigint, revision bigint, job_id bigint, claim bigint, progress text, waits_for text,
    sets_timer boolean, wake_in double precision,
    "position" integer, transition integer, kind text, step_name text, resume text, value text, detail text, fact text
);

-- Commits such moves, and returns their numbers. One is left out for the reasons for which commit_moves refuses
-- a move, and also if its job is locked, as it is while it is being taken back. The plans are pinned as in
-- commit_alone.
-- OFFSET 0 keeps the planner from making the check of claims a join, so each is one lookup by id.
CREATE FUNCTION queuety.record_steps(steps queuety.recorded_step[])
RETURNS integer[] LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off
SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    v_now timestamptz := queuety.now();
    v_moves integer[];
    v_due_in double precision;
BEGIN
    -- The row is found by its ctid, so that no plan can begin with the runs and search the steps for each.
    WITH moved AS (
        UPDATE queuety.runs AS r
        SET revision = r.revision + 1, updated_at = v_now, progress = s.progress, step_name = s.waits_for, error = NULL,
            wake_at = CASE WHEN s.sets_timer THEN v_now + s.wake_in * interval '1 second' ELSE r.wake_at END
        FROM unnest(steps) AS s
        WHERE s.revision IS NOT NULL AND r.ctid = (
            SELECT ctid FROM queuety.runs WHERE id = s.run_id AND revision = s.revision AND (deadline_at <= v_now) IS NOT TRUE
                AND EXISTS (SELECT FROM queuety.live_claims WHERE job_id = s.job_id AND claim = s.claim FOR SHARE SKIP LOCKED OFFSET 0)
            FOR NO KEY UPDATE SKIP LOCKED)
        RETURNING s.move, s.wake_in
    ), recorded AS (
        INSERT INTO queuety.history (run_id, at, position, transition, kind, step_name, resume, patch, detail, fact)
        SELECT run_id, v_now, position, transition, kind, step_name, resume, value, detail, fact
        FROM unnest(steps) WHERE move = ANY (ARRAY(SELECT move FROM moved))
    )
    SELECT array_agg(move), min(wake_in) INTO v_moves, v_due_in FROM moved;
    IF v_due_in IS NOT NULL THEN
        PERFORM queuety.notify_due(v_due_in);
    END IF;
    RETURN v_moves;
END $$;

-- These types are the classes in storage/commit.py. In moves that came as JSON, a flag that is false is NULL.
CREATE TYPE queuety.run_change AS (
    id bigint, revision bigint, status text, progress text, step_name text, state text, result text, error text,
    has_ended boolean, is_overdue boolean, keeps_timer boolean, wake_in double precision,
    sets_deadline boolean, deadline_in double precision, trees bigint[]
);

CREATE TYPE queuety.move_cause AS (move integer, job_id bigint, claim bigint, is_completed boolean, result text, other_outcome text);

CREATE TYPE queuety.history_entry AS (
    "position" integer, transition integer, kind text, step_name text, resume text, patch text, changes text,
    forgotten text, detail text, refused_output text, fact text, move integer
);

CREATE TYPE queuety.run_job AS (spec integer, payload text, move integer, epoch integer, index integer);

-- `causes` is sorted by job. A list that would be empty is NULL.
CREATE TYPE queuety.moves AS (
    runs queuety.run_change[], causes queuety.move_cause[], entries queuety.history_entry[], specs jsonb,
    jobs queuety.run_job[], ended integer[], tree_uses jsonb, effects jsonb, due_in double precision
);

-- Commits moves of existing runs, which are sorted by run.
--
-- `run_ids` has each move's run, or NULL if the move was refused. Its sender then loads the run and decides
-- again. A move is refused if its run has moved on or is locked, a job's claim is gone, the deadline has passed
-- since it was decided, or a tree has no room. Without `may_wait`, it is also refused if it would have to wait
-- for a caller's open transaction.
CREATE FUNCTION queuety.commit_moves(
    moves queuety.moves, may_wait boolean, in_exchange boolean, OUT run_ids bigint[], OUT woken bigint[], OUT added bigint[]
) LANGUAGE plpgsql AS $$
DECLARE
    v_now timestamptz := queuety.now();
    v_tids tid[];
    v_stored record;
BEGIN
    -- OFFSET 0 keeps the planner from making the check of claims a join, so each is one lookup by id.
    SELECT array_agg(r.id), array_agg(r.ctid) INTO run_ids, v_tids
    FROM unnest(moves.runs) WITH ORDINALITY AS c LEFT JOIN LATERAL (
        SELECT id, ctid FROM queuety.runs
        WHERE id = c.id AND revision = c.revision AND (deadline_at <= v_now AND c.is_overdue IS NOT TRUE) IS NOT TRUE
            AND c.ordinality <> ALL (ARRAY(
                SELECT move FROM unnest(moves.causes) AS cause
                WHERE NOT EXISTS (SELECT FROM queuety.live_claims WHERE job_id = cause.job_id AND claim = cause.claim OFFSET 0)))
        FOR NO KEY UPDATE SKIP LOCKED
    ) AS r ON true;

    IF NOT may_wait AND moves.effects IS NOT NULL THEN
        run_ids := queuety.refuse_moves_with_locked_waits(moves.effects, run_ids);
    END IF;
    IF moves.tree_uses IS NOT NULL THEN
        run_ids := queuety.count_moves_in_trees(moves.tree_uses, run_ids, may_wait);
    END IF;

    -- The rows are found by their ctids, so that no plan can begin with the runs and search the changes for each.
    UPDATE queuety.runs AS r SET
        revision = r.revision + 1, updated_at = v_now, status = c.status, step_name = c.step_name, progress = c.progress,
        state = coalesce(c.state, r.state), result = coalesce(c.result, r.result), error = c.error,
        finished_at = CASE WHEN c.has_ended THEN coalesce(r.finished_at, v_now) END,
        wake_at = CASE WHEN c.keeps_timer THEN r.wake_at ELSE v_now + c.wake_in * interval '1 second' END,
        deadline_at = CASE WHEN c.sets_deadline THEN
            -- The deadline that a run's first move sets counts from its dispatch.
            CASE WHEN r.revision = 0 AND r.finished_at IS NULL THEN r.created_at ELSE v_now END + c.deadline_in * interval '1 second'
        ELSE r.deadline_at END,
        trees = coalesce(c.trees, r.trees)
    FROM unnest(moves.runs) WITH ORDINALITY AS c
    WHERE r.ctid = v_tids[c.ordinality] AND run_ids[c.ordinality] IS NOT NULL;

    v_stored := queuety.store_moves(moves, run_ids, v_now, in_exchange);
    woken := v_stored.woken;
    added := v_stored.added;
END $$;

-- A caller's open transaction that has ended an awaited run holds the row of that wait. A move that deletes
-- the row would stall its worker, so it is refused. Returns `run_ids` with NULL for those moves.
CREATE FUNCTION queuety.refuse_moves_with_locked_waits(effects jsonb, run_ids bigint[])
RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    v_move integer;
BEGIN
    FOR v_move IN SELECT e -> 'move' FROM jsonb_array_elements(effects) AS e WHERE e ->> 'type' = 'StopWaiting' LOOP
        IF (SELECT count(*) FROM queuety.waits WHERE waiter_id = run_ids[v_move]) > (
            SELECT count(*) FROM (SELECT FROM queuety.waits WHERE waiter_id = run_ids[v_move] FOR UPDATE SKIP LOCKED) AS free
        ) THEN
            run_ids[v_move] := NULL;
        END IF;
    END LOOP;
    RETURN run_ids;
END $$;

-- commit_moves for a caller that is not a worker's exchange. Like the exchange, it pins its plans to index
-- lookups, since a plan that was made while the tables were small would later read them whole.
CREATE FUNCTION queuety.commit_alone(moves text, may_wait boolean, OUT run_ids bigint[], OUT woken bigint[])
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off
SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    v_committed record := queuety.commit_moves(jsonb_populate_record(NULL::queuety.moves, moves::jsonb), may_wait, false);
BEGIN
    run_ids := v_committed.run_ids;
    woken := v_committed.woken;
END $$;

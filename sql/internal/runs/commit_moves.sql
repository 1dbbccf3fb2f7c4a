-- The new values of a run's row: RunChange in storage/commit.py. A flag that is false arrives as NULL.
CREATE TYPE queuety.run_change AS (
    id bigint, revision bigint, status text, step_name text, progress text, state text, result text, error text,
    has_ended boolean, is_overdue boolean, keeps_timer boolean, wake_in double precision,
    sets_deadline boolean, deadline_in double precision, trees bigint[], job_ids bigint[], claims bigint[]
);

-- Commits moves of existing runs. `moves` is a MovesDocument (storage/commit.py), sorted by run.
--
-- `run_ids` has each move's run, or NULL if the move was refused. Its sender then loads the run and decides
-- again. A move is refused if its run has moved on or is locked, a job's claim is gone, the deadline has passed
-- since it was decided, or a tree has no room. Without `may_wait`, it is also refused if it would have to wait
-- for a caller's open transaction.
CREATE FUNCTION queuety.commit_moves(
    moves jsonb, may_wait boolean, in_exchange boolean, OUT run_ids bigint[], OUT woken bigint[], OUT added bigint[]
) LANGUAGE plpgsql AS $$
DECLARE
    v_now timestamptz := queuety.now();
    v_changes queuety.run_change[] := ARRAY(SELECT jsonb_populate_recordset(NULL::queuety.run_change, moves -> 'runs'));
    v_sorted_ids bigint[];
    v_stored record;
BEGIN
    -- width_bucket finds an id's place in a sorted array by binary search. It stands in for a join, whose
    -- plan would depend on statistics that are always stale for a queue.
    SELECT array_agg(c.id), array_agg((
        SELECT r.id FROM queuety.runs AS r
        WHERE r.id = c.id AND r.revision = c.revision AND (r.deadline_at <= v_now AND c.is_overdue IS NULL) IS NOT TRUE
            AND cardinality(coalesce(c.job_ids, '{}')) = (
                SELECT count(*) FROM queuety.jobs AS j WHERE j.id = ANY (c.job_ids)
                    AND j.claim = c.claims[width_bucket(j.id, c.job_ids)] AND j.stop_reason IS NULL)
        FOR NO KEY UPDATE SKIP LOCKED))
    INTO v_sorted_ids, run_ids FROM unnest(v_changes) AS c;

    IF NOT may_wait AND moves ? 'effects' THEN
        run_ids := queuety.refuse_moves_with_locked_waits(moves -> 'effects', run_ids);
    END IF;
    IF moves ? 'tree_uses' THEN
        run_ids := queuety.count_moves_in_trees(moves -> 'tree_uses', run_ids, may_wait);
    END IF;

    -- OFFSET 0 makes the planner fetch a run's change from the array once, and not once for each column.
    UPDATE queuety.runs AS r SET
        revision = r.revision + 1, updated_at = v_now,
        (status, step_name, progress, state, result, error, finished_at, wake_at, deadline_at, trees) = (
            SELECT (c).status, (c).step_name, (c).progress, coalesce((c).state, r.state), coalesce((c).result, r.result),
                (c).error, CASE WHEN (c).has_ended THEN coalesce(r.finished_at, v_now) END,
                CASE WHEN (c).keeps_timer THEN r.wake_at ELSE v_now + (c).wake_in * interval '1 second' END,
                CASE WHEN (c).sets_deadline THEN
                    -- The deadline that a run's first move sets counts from its dispatch.
                    CASE WHEN r.revision = 0 AND r.finished_at IS NULL THEN r.created_at ELSE v_now END
                        + (c).deadline_in * interval '1 second'
                ELSE r.deadline_at END,
                coalesce((c).trees, r.trees)
            FROM (SELECT v_changes[width_bucket(r.id, v_sorted_ids)] AS c OFFSET 0) AS change)
    WHERE r.id = ANY (run_ids);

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
BEGIN
    SELECT c.run_ids, c.woken INTO run_ids, woken FROM queuety.commit_moves(moves::jsonb, may_wait, false) AS c;
END $$;

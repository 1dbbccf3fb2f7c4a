CREATE TYPE queuety.run_change AS (
    id bigint, revision bigint, status text, step_name text, progress text, state text, result text,
    error text, has_ended boolean, is_overdue boolean, wake_in double precision, deadline_in double precision,
    trees bigint[], job_ids bigint[], claims bigint[]
);

-- Commits moves of existing runs, sorted by id. `ids` has each run's id, or 0 where the move was
-- refused: its run had moved on or was locked, a job's claim was gone, the deadline had passed unseen,
-- or a tree had no room. Its sender then loads the run and decides again. Without `may_wait`, a move is
-- also refused if it would wait for a caller's open transaction.
CREATE FUNCTION queuety.commit_moves(
    moves jsonb, may_wait boolean, in_exchange boolean, OUT ids bigint[], OUT woken bigint[], OUT added bigint[]
) LANGUAGE plpgsql AS $$
DECLARE
    v_now timestamptz := queuety.now();
    v_changes queuety.run_change[] := ARRAY(SELECT jsonb_populate_recordset(NULL::queuety.run_change, moves -> 'runs'));
    v_sorted bigint[];
    v_use record;
    v_move integer;
    v_effects record;
BEGIN
    SELECT array_agg(c.id), array_agg(coalesce((
        SELECT r.id FROM queuety.runs AS r
        WHERE r.id = c.id AND r.revision = c.revision AND (r.deadline_at <= v_now AND c.is_overdue IS NULL) IS NOT TRUE
            AND cardinality(coalesce(c.job_ids, '{}')) = (
                SELECT count(*) FROM queuety.jobs AS j WHERE j.id = ANY (c.job_ids)
                    AND j.claim = c.claims[width_bucket(j.id, c.job_ids)] AND j.stop_reason IS NULL)
        FOR NO KEY UPDATE SKIP LOCKED), 0))
    INTO v_sorted, ids FROM unnest(v_changes) AS c;

    -- A caller's open transaction that has ended an awaited run holds that wait, and must stall no worker.
    IF NOT may_wait AND moves ? 'rare' THEN
        FOR v_move IN SELECT e -> 'move' FROM jsonb_array_elements(moves -> 'rare') AS e WHERE e ->> 'type' = 'StopWaiting' LOOP
            IF (SELECT count(*) FROM queuety.waits WHERE waiter_id = ids[v_move]) > (
                SELECT count(*) FROM (SELECT FROM queuety.waits WHERE waiter_id = ids[v_move] FOR UPDATE SKIP LOCKED) AS free
            ) THEN
                ids[v_move] := 0;
            END IF;
        END LOOP;
    END IF;

    IF moves ? 'tree_uses' THEN
        FOR v_use IN SELECT * FROM jsonb_to_recordset(moves -> 'tree_uses') AS u (
            move integer, trees bigint[], cost bigint, held bigint, workflows bigint)
        LOOP
            CONTINUE WHEN ids[v_use.move] = 0;
            IF queuety.count_in_trees(v_use.trees, v_use.cost, v_use.held, v_use.workflows, true, may_wait) IS NOT NULL THEN
                ids[v_use.move] := 0;
            END IF;
        END LOOP;
    END IF;

    -- A timer of NULL stays as it is, and a negative one is cleared. The deadline that a run's first
    -- move sets counts from its dispatch.
    UPDATE queuety.runs AS r SET
        revision = r.revision + 1, updated_at = v_now,
        (status, step_name, progress, state, result, error, finished_at, wake_at, deadline_at, trees) = (
            SELECT (c).status, (c).step_name, (c).progress, coalesce((c).state, r.state), coalesce((c).result, r.result),
                (c).error, CASE WHEN (c).has_ended THEN coalesce(r.finished_at, v_now) END,
                CASE WHEN (c).wake_in IS NULL THEN r.wake_at ELSE queuety.timer(v_now, (c).wake_in) END,
                CASE WHEN (c).deadline_in IS NULL THEN r.deadline_at ELSE queuety.timer(
                    CASE WHEN r.revision = 0 AND r.finished_at IS NULL THEN r.created_at ELSE v_now END, (c).deadline_in) END,
                coalesce((c).trees, r.trees)
            FROM (SELECT v_changes[width_bucket(r.id, v_sorted)] AS c OFFSET 0) AS change)
    WHERE r.id = ANY (ids);

    v_effects := queuety.apply_effects(moves, ids, v_now, in_exchange);
    woken := v_effects.woken;
    added := v_effects.added;
END $$;

CREATE FUNCTION queuety.timer(at timestamptz, seconds double precision)
RETURNS timestamptz LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN seconds >= 0 THEN at + seconds * interval '1 second' END
$$;

-- The same from outside a worker's exchange.
CREATE FUNCTION queuety.commit_alone(moves text, may_wait boolean, OUT ids bigint[], OUT woken bigint[])
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off
SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    SELECT c.ids, c.woken INTO ids, woken FROM queuety.commit_moves(moves::jsonb, may_wait, false) AS c;
END $$;

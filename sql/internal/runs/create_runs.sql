-- The columns of a run that no move changes: NewRun in storage/dispatch.py.
CREATE TYPE queuety.new_run AS (
    definition text, initial_state text, idempotency_key text, account text, tags jsonb, trace text,
    parent_id bigint, root_id bigint, inherited_trees bigint[], inherited_spend bigint
);

-- Creates runs with their first moves. `creation` is a Creation (storage/dispatch.py). Returns each run's id,
-- and whether it is new. Where an idempotency key was taken, the id is that of the run which took it.
-- `definitions` has the hashes of all that the runs need. If any must be stored first, it returns NULLs.
-- A key that an open transaction has taken makes this wait, or soon raise an error if `may_wait` is false.
-- The plans are pinned as in commit_alone.
CREATE FUNCTION queuety.create_runs(
    creation text, definitions text[], are_just_stored boolean, may_wait boolean,
    OUT run_ids bigint[], OUT are_new boolean[]
) LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off
SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    v_now timestamptz := queuety.now();
    v_creation jsonb;
    v_runs jsonb;
    v_moves queuety.moves;
    v_is_safe boolean := queuety.make_ids_safe();
    -- NULL for a run that is not created.
    v_new_ids bigint[];
    v_keyed record;
    v_stored record;
BEGIN
    -- A caller's older snapshot doesn't show the definitions that were just stored.
    IF NOT queuety.hold_definitions(definitions) AND NOT are_just_stored THEN
        RETURN;
    END IF;
    v_creation := creation::jsonb;
    v_runs := v_creation -> 'runs';
    v_moves := jsonb_populate_record(NULL::queuety.moves, v_creation -> 'moves');
    FOR k IN 1 .. jsonb_array_length(v_runs) LOOP
        v_new_ids[k] := nextval('queuety.run_ids');
    END LOOP;
    run_ids := v_new_ids;
    are_new := array_fill(true, ARRAY[cardinality(run_ids)]);
    IF v_runs @? '$[*].idempotency_key' THEN
        IF NOT may_wait THEN
            PERFORM set_config('lock_timeout', '10ms', true);
        END IF;
        -- Keys are taken in order, so that two batches with the same keys can't deadlock. The loop gets the losers.
        FOR v_keyed IN
            WITH keyed AS (
                SELECT run ->> 'idempotency_key' AS key, move FROM jsonb_array_elements(v_runs) WITH ORDINALITY AS each (run, move)
                WHERE run ? 'idempotency_key'
            ), taken AS (
                INSERT INTO queuety.workflow_dispatch_keys SELECT key, run_ids[move] FROM keyed ORDER BY key, move
                ON CONFLICT DO NOTHING RETURNING workflow_id
            )
            SELECT * FROM keyed WHERE run_ids[move] NOT IN (SELECT workflow_id FROM taken)
        LOOP
            v_new_ids[v_keyed.move] := NULL;
            are_new[v_keyed.move] := false;
            run_ids[v_keyed.move] := (SELECT workflow_id FROM queuety.workflow_dispatch_keys WHERE idempotency_key = v_keyed.key);
        END LOOP;
    END IF;

    INSERT INTO queuety.runs (
        id, created_at, updated_at, definition, status, progress, initial_state, state, step_name, finished_at,
        wake_at, deadline_at, trees, error, idempotency_key, account, tags, trace, parent_id, root_id)
    SELECT v_new_ids[ordinality], v_now, v_now, definition, status, progress, initial_state, state, step_name,
        CASE WHEN has_ended THEN v_now END, v_now + wake_in * interval '1 second', v_now + deadline_in * interval '1 second',
        coalesce(inherited_trees, trees), error, idempotency_key, account, tags, trace, parent_id, root_id
    FROM ROWS FROM (jsonb_populate_recordset(NULL::queuety.new_run, v_runs), unnest(v_moves.runs)) WITH ORDINALITY
    WHERE v_new_ids[ordinality] IS NOT NULL;

    IF v_runs @? '$[*].inherited_spend' THEN
        INSERT INTO queuety.meters (id, spend, inherited)
        SELECT v_new_ids[ordinality], 0, inherited_spend FROM jsonb_populate_recordset(NULL::queuety.new_run, v_runs) WITH ORDINALITY
        WHERE inherited_spend IS NOT NULL AND v_new_ids[ordinality] IS NOT NULL;
    END IF;
    v_stored := queuety.store_moves(v_moves, v_new_ids, v_now, false);
END $$;

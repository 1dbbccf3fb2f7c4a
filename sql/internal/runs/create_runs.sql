-- Creates runs with their first moves, and returns their ids in order. An id is negated where the run's
-- idempotency key was taken: it is then the first run's, and nothing was created.
CREATE FUNCTION queuety.create_runs(document text)
RETURNS bigint[] LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off
SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    v_now timestamptz := queuety.now();
    v_moves jsonb := document::jsonb;
    v_ids bigint[] := ARRAY(SELECT nextval('queuety.run_ids') FROM generate_series(1, jsonb_array_length(v_moves -> 'runs')));
    v_answers bigint[] := v_ids;
    v_key record;
BEGIN
    IF v_moves ? 'keys' THEN
        -- In order, so that two batches with the same keys can't deadlock.
        FOR v_key IN SELECT * FROM jsonb_to_recordset(v_moves -> 'keys') AS k (move integer, key text) ORDER BY key, move LOOP
            INSERT INTO queuety.workflow_dispatch_keys VALUES (v_key.key, v_ids[v_key.move]) ON CONFLICT DO NOTHING;
            CONTINUE WHEN FOUND;
            v_ids[v_key.move] := 0;
            v_answers[v_key.move] := -(SELECT workflow_id FROM queuety.workflow_dispatch_keys WHERE idempotency_key = v_key.key);
        END LOOP;
    END IF;

    INSERT INTO queuety.runs (
        id, created_at, updated_at, definition, status, progress, initial_state, state, step_name, finished_at,
        wake_at, deadline_at, trees, error, idempotency_key, tags, trace, parent_id, root_id)
    SELECT v_ids[k], v_now, v_now, definition, status, progress, initial_state, state, step_name,
        CASE WHEN has_ended THEN v_now END, queuety.timer(v_now, wake_in), queuety.timer(v_now, deadline_in),
        trees, error, idempotency_key, tags, trace, parent_id, root_id
    FROM ROWS FROM (jsonb_to_recordset(v_moves -> 'runs') AS (
        definition text, status text, progress text, initial_state text, state text, step_name text,
        has_ended boolean, wake_in double precision, deadline_in double precision, trees bigint[], error text,
        idempotency_key text, tags jsonb, trace text, parent_id bigint, root_id bigint
    )) WITH ORDINALITY AS given (
        definition, status, progress, initial_state, state, step_name, has_ended, wake_in, deadline_in, trees,
        error, idempotency_key, tags, trace, parent_id, root_id, k)
    WHERE v_ids[k] <> 0;

    -- A fork starts with what its source had spent.
    IF v_moves ? 'spent' THEN
        INSERT INTO queuety.meters SELECT v_ids[(s ->> 0)::integer], (s ->> 1)::bigint
        FROM jsonb_array_elements(v_moves -> 'spent') AS s;
    END IF;
    PERFORM queuety.apply_effects(v_moves, v_ids, v_now, false);
    RETURN v_answers;
END $$;

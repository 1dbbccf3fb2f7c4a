-- Stores all that moves do beyond their own runs' rows. `moves` is a MovesDocument (storage/commit.py).
-- `run_ids` has the run of each move, or NULL for a move that must be left out.
-- Returns the runs that now have something to handle, and the jobs that were added.
CREATE FUNCTION queuety.store_moves(
    moves jsonb, run_ids bigint[], at timestamptz, in_exchange boolean, OUT woken bigint[], OUT added bigint[]
) LANGUAGE plpgsql AS $$
DECLARE
    v_effect jsonb;
BEGIN
    IF array_position(run_ids, NULL) IS NOT NULL THEN
        moves := queuety.without_refused_moves(moves, run_ids);
    END IF;

    IF moves ? 'outcomes' THEN
        PERFORM queuety.settle_jobs(moves -> 'outcomes');
    END IF;
    IF moves ? 'entries' THEN
        INSERT INTO queuety.history (
            run_id, at, position, transition, kind, step_name, resume, patch, changes, forgotten, detail, refused_output, fact)
        SELECT run_ids[move], at, position, transition, kind, step_name, resume, patch, changes, forgotten, detail,
            refused_output, fact
        FROM jsonb_to_recordset(moves -> 'entries') AS entry (
            move integer, position integer, transition integer, kind text, step_name text, resume text, patch text,
            changes text, forgotten text, detail text, refused_output text, fact text);
    END IF;
    IF moves ? 'effects' THEN
        FOR v_effect IN SELECT jsonb_array_elements(moves -> 'effects') LOOP
            woken := woken || queuety.apply_effect(run_ids[(v_effect ->> 'move')::integer], v_effect, at);
        END LOOP;
    END IF;
    IF moves ? 'jobs' THEN
        SELECT queuety.add_jobs(
            moves -> 'specs', array_agg(payload), array_agg(spec), run_ids => array_agg(run_ids[move]),
            epochs => array_agg(epoch), indexes => array_agg(index), notifies => NOT in_exchange)
        INTO added FROM jsonb_to_recordset(moves -> 'jobs') AS (spec integer, payload text, move integer, epoch integer, index integer);
    END IF;
    IF moves ? 'ended' THEN
        woken := woken || queuety.announce_endings(
            ARRAY(SELECT run_ids[move::integer] FROM jsonb_array_elements(moves -> 'ended') AS move), in_exchange);
    END IF;

    IF moves ? 'due_in' THEN
        PERFORM queuety.notify_due((moves -> 'due_in')::double precision);
    END IF;
    IF woken <> '{}' AND NOT in_exchange THEN
        PERFORM queuety.notify_due(0);
    END IF;
END $$;

-- The document less the parts of the moves that have NULL in `run_ids`. A list that becomes empty is left out.
CREATE FUNCTION queuety.without_refused_moves(moves jsonb, run_ids bigint[])
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    v_list text;
    v_kept jsonb;
BEGIN
    FOREACH v_list IN ARRAY '{outcomes, entries, effects, jobs, ended}'::text[] LOOP
        CONTINUE WHEN NOT moves ? v_list;
        IF v_list = 'outcomes' THEN
            SELECT jsonb_agg(outcome) INTO v_kept FROM jsonb_array_elements(moves -> v_list) AS outcome
            WHERE outcome -> 'id' NOT IN (
                SELECT jsonb_array_elements(change -> 'job_ids')
                FROM jsonb_array_elements(moves -> 'runs') WITH ORDINALITY AS each (change, move)
                WHERE run_ids[move] IS NULL);
        ELSE
            SELECT jsonb_agg(part) INTO v_kept FROM jsonb_array_elements(moves -> v_list) AS part
            WHERE run_ids[(CASE v_list WHEN 'ended' THEN part ELSE part -> 'move' END)::integer] IS NOT NULL;
        END IF;
        moves := CASE WHEN v_kept IS NULL THEN moves - v_list ELSE jsonb_set(moves, ARRAY[v_list], v_kept) END;
    END LOOP;
    RETURN moves;
END $$;

-- Tells the runs and the callers that wait for these runs, whose ids are sorted. Returns the runs that it told.
CREATE FUNCTION queuety.announce_endings(ended bigint[], in_exchange boolean)
RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    v_waiters bigint[];
BEGIN
    -- Most runs have no waiter, and one look at the range of ids is cheaper than a look for each.
    IF EXISTS (SELECT FROM queuety.waits WHERE run_id BETWEEN ended[1] AND ended[cardinality(ended)]) THEN
        v_waiters := queuety.tell_waiters(ended);
    END IF;
    IF queuety.may_have_waiters(in_exchange) THEN
        PERFORM queuety.notify_waiters('runs', ended[1], ended[cardinality(ended)]);
    END IF;
    -- A caller's older snapshot may hide a waiter, so a worker tells the waiters again after the commit.
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        INSERT INTO queuety.inbox (run_id, kind) SELECT unnest(ended), 'tell_waiters';
    END IF;
    RETURN v_waiters;
END $$;

-- Stores all that moves do beyond their own runs' rows.
-- `run_ids` has the run of each move, or NULL for a move that must be left out.
-- Returns the runs that now have something to handle, and the jobs that were added.
CREATE FUNCTION queuety.store_moves(
    moves queuety.moves, run_ids bigint[], at timestamptz, in_exchange boolean, OUT woken bigint[], OUT added bigint[]
) LANGUAGE plpgsql AS $$
DECLARE
    v_causes record;
    v_count integer;
    v_effect jsonb;
    v_run_id bigint;
    v_ended bigint[];
    v_move integer;
BEGIN
    IF moves.causes IS NOT NULL THEN
        SELECT array_agg(job_id) FILTER (WHERE is_completed) AS ids, array_agg(claim) FILTER (WHERE is_completed) AS claims,
            array_agg(result) FILTER (WHERE is_completed) AS results, string_agg(other_outcome, ',') AS other_outcomes
        INTO v_causes FROM unnest(moves.causes) WHERE run_ids[move] IS NOT NULL;
        IF v_causes.ids IS NOT NULL THEN
            v_count := queuety.finish_jobs(v_causes.ids, v_causes.claims, NULL, v_causes.results, NULL, NULL);
        END IF;
        IF v_causes.other_outcomes IS NOT NULL THEN
            PERFORM queuety.settle_jobs(('[' || v_causes.other_outcomes || ']')::jsonb);
        END IF;
    END IF;
    IF moves.entries IS NOT NULL THEN
        INSERT INTO queuety.history (
            run_id, at, position, transition, kind, step_name, resume, patch, changes, forgotten, detail, refused_output, fact)
        SELECT run_ids[move], at, position, transition, kind, step_name, resume, patch, changes, forgotten, detail,
            refused_output, fact
        FROM unnest(moves.entries) WHERE run_ids[move] IS NOT NULL;
    END IF;
    IF moves.effects IS NOT NULL THEN
        FOR v_effect IN SELECT jsonb_array_elements(moves.effects) LOOP
            v_run_id := run_ids[(v_effect -> 'move')::integer];
            CONTINUE WHEN v_run_id IS NULL;
            woken := woken || queuety.apply_effect(v_run_id, v_effect, at);
        END LOOP;
    END IF;
    IF moves.jobs IS NOT NULL THEN
        SELECT queuety.add_jobs(
            moves.specs, array_agg(payload), array_agg(spec), run_ids => array_agg(run_ids[move]),
            epochs => array_agg(epoch), indexes => array_agg(index), notifies => NOT in_exchange)
        INTO added FROM unnest(moves.jobs) WHERE run_ids[move] IS NOT NULL HAVING count(*) > 0;
    END IF;
    FOREACH v_move IN ARRAY coalesce(moves.ended, '{}') LOOP
        CONTINUE WHEN run_ids[v_move] IS NULL;
        v_ended := v_ended || run_ids[v_move];
    END LOOP;
    IF v_ended IS NOT NULL THEN
        woken := woken || queuety.announce_endings(v_ended, in_exchange);
    END IF;

    IF moves.due_in IS NOT NULL THEN
        PERFORM queuety.notify_due(moves.due_in);
    END IF;
    IF woken <> '{}' AND NOT in_exchange THEN
        PERFORM queuety.notify_due(0);
    END IF;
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

-- Applies one effect of a move of the run `run`, and returns the runs that it gave something to handle.
-- The effects and their fields are the classes in engine/effects.py.
CREATE FUNCTION queuety.apply_effect(run bigint, effect jsonb, at timestamptz)
RETURNS bigint[] LANGUAGE plpgsql AS $$
BEGIN
    CASE effect ->> 'type'
    WHEN 'DeleteMessages' THEN
        RETURN queuety.delete_messages(run, queuety.id_array(effect -> 'ids'), (effect -> 'has_more')::boolean);
    WHEN 'CancelJobs' THEN
        PERFORM queuety.cancel_jobs(ARRAY(SELECT id FROM queuety.jobs WHERE run_id = run), effect ->> 'reason');
    WHEN 'StoreSignal' THEN
        INSERT INTO queuety.signals (run_id, number, is_consumed, at, name, payload, idempotency_key)
        VALUES (run, (effect -> 'number')::integer, (effect -> 'is_consumed')::boolean, at,
            effect ->> 'name', effect ->> 'payload', effect ->> 'key');
    WHEN 'ConsumeSignal' THEN
        UPDATE queuety.signals SET is_consumed = true WHERE run_id = run AND number = (effect -> 'number')::integer;
    WHEN 'CreateTree' THEN
        PERFORM queuety.create_tree(run, effect -> 'tree');
    WHEN 'LimitTree' THEN
        PERFORM queuety.limit_tree((effect -> 'tree_id')::bigint, effect -> 'limits');
    WHEN 'StartChildren' THEN
        RETURN queuety.start_children(run, effect, at);
    WHEN 'AwaitRuns' THEN
        PERFORM queuety.await_runs(
            run, queuety.id_array(effect -> 'ids'), (effect -> 'epoch')::integer, (effect -> 'will_move')::boolean);
    WHEN 'StopWaiting' THEN
        DELETE FROM queuety.waits WHERE waiter_id = run;
    WHEN 'CancelChild' THEN
        RETURN queuety.send_message((effect -> 'child_id')::bigint, 'cancel');
    WHEN 'RetryChild' THEN
        RETURN queuety.send_message((effect -> 'child_id')::bigint, 'retry');
    WHEN 'CancelDescendants' THEN
        RETURN queuety.cancel_descendants(run);
    ELSE
        RETURN queuety.apply_durable_effect(run, effect, at);
    END CASE;
    RETURN NULL;
END $$;

-- A JSON list of ids as an array. The two differ only in their brackets, and swapping those takes no query.
CREATE FUNCTION queuety.id_array(ids jsonb)
RETURNS bigint[] LANGUAGE sql STABLE AS $$ SELECT translate(ids::text, '[]', '{}')::bigint[] $$;

-- Leaves a message for a run to handle in its own next move, and returns that run.
CREATE FUNCTION queuety.send_message(run bigint, of_kind text)
RETURNS bigint[] LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO queuety.inbox (run_id, kind) SELECT id, of_kind FROM queuety.runs WHERE id = run;
    RETURN ARRAY[run];
END $$;

-- A move reads one page of its inbox. If more is left, the run is woken again.
CREATE FUNCTION queuety.delete_messages(run bigint, message_ids bigint[], has_more boolean)
RETURNS bigint[] LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM queuety.inbox WHERE run_id = run AND id = ANY (message_ids);
    RETURN CASE WHEN has_more THEN ARRAY[run] END;
END $$;

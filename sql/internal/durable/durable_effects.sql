-- Applies one effect of a durable function's move, and returns the runs that it gave something to handle.
-- The effects and their fields are the classes in durable/engine/effects.py.
CREATE FUNCTION queuety.apply_durable_effect(run bigint, effect jsonb, at timestamptz)
RETURNS bigint[] LANGUAGE plpgsql AS $$
BEGIN
    CASE effect ->> 'type'
    WHEN 'StoreArrivals' THEN
        PERFORM queuety.store_arrivals(run, effect -> 'arrivals', at);
    WHEN 'DeleteArrivals' THEN
        DELETE FROM queuety.arrivals WHERE run_id = run AND number = ANY (queuety.id_array(effect -> 'numbers')::integer[]);
    WHEN 'AwaitCalls' THEN
        -- A run that this transaction has created can't have ended unseen. arm_waits checks any other.
        INSERT INTO queuety.waits (waiter_id, run_id, epoch, status, is_child)
        SELECT run, call.run_id, number, CASE WHEN is_new THEN 'armed' ELSE 'new' END, is_child
        FROM jsonb_to_recordset(effect -> 'calls') AS call (run_id bigint, number integer, is_child boolean, is_new boolean);
        IF effect -> 'calls' @> '[{"is_new": false}]' THEN
            PERFORM queuety.notify_due(0);
        END IF;
    WHEN 'CancelCalls' THEN
        PERFORM queuety.cancel_jobs(
            ARRAY(SELECT id FROM queuety.jobs WHERE run_id = run AND epoch = ANY (queuety.id_array(effect -> 'numbers'))),
            'its function no longer waited for it');
        RETURN queuety.cancel_awaited_children(run, queuety.id_array(effect -> 'numbers'));
    WHEN 'CancelChildren' THEN
        RETURN queuety.cancel_awaited_children(run, NULL);
    WHEN 'TellBody' THEN
        PERFORM queuety.notify_due(0);
    WHEN 'ResetAttempts' THEN
        UPDATE queuety.jobs SET attempts = 1, losses = NULL, is_suspect = false WHERE id = (effect -> 'job_id')::bigint;
    WHEN 'DeleteRecord' THEN
        DELETE FROM queuety.history WHERE run_id = run AND position <= (effect -> 'through')::integer;
        DELETE FROM queuety.arrivals WHERE run_id = run;
        DELETE FROM queuety.signals WHERE run_id = run AND is_consumed AND idempotency_key IS NULL;
    END CASE;
    RETURN NULL;
END $$;

-- Keeps results until the body is told them. That of a run is read from its row, and the wait for it ends.
CREATE FUNCTION queuety.store_arrivals(run bigint, arrivals jsonb, at timestamptz)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_ended_runs bigint[] := queuety.id_array(jsonb_path_query_array(arrivals, '$[*].ended_run'));
BEGIN
    -- OFFSET 0 keeps the subquery one index lookup for each run.
    INSERT INTO queuety.arrivals (run_id, number, at, value, failure)
    SELECT run, a.number, at, coalesce(a.value, r.value), CASE
        WHEN a.ended_run IS NULL OR r.value IS NOT NULL THEN a.failure
        WHEN r.status IS NULL THEN json_build_object('error', 'NotFound', 'message', format('There is no run %s.', a.ended_run))::text
        ELSE json_build_object('error', 'WorkflowFailed', 'message', format('Run %s %s: %s', a.ended_run,
            CASE r.status WHEN 'cancelled' THEN 'was cancelled' ELSE 'failed' END, coalesce(r.error, 'it has been retried since')))::text
        END
    FROM jsonb_to_recordset(arrivals) AS a (number integer, value text, failure text, ended_run bigint)
    LEFT JOIN LATERAL (
        SELECT status, error, CASE WHEN status = 'completed' THEN queuety.result_of(runs) END AS value
        FROM queuety.runs WHERE id = a.ended_run OFFSET 0
    ) AS r ON true;
    IF v_ended_runs <> '{}' THEN
        DELETE FROM queuety.waits WHERE run_id = ANY (v_ended_runs) AND waiter_id = run;
    END IF;
END $$;

-- What result() gives for a run that has completed: a durable function's value, or else the final state.
-- The other runs that have a `result` are children, and their progress says which keys it has.
CREATE FUNCTION queuety.result_of(run queuety.runs)
RETURNS text LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN run.result IS NOT NULL AND run.progress::json -> 'own_keys' IS NULL THEN run.result
        ELSE coalesce(run.state, run.initial_state) END
$$;

-- Asks the children with these numbers, or else all, to cancel themselves in their own next moves.
CREATE FUNCTION queuety.cancel_awaited_children(run bigint, numbers bigint[])
RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    v_asked bigint[];
BEGIN
    WITH asked AS (
        INSERT INTO queuety.inbox (run_id, kind) SELECT run_id, 'cancel' FROM queuety.waits
        WHERE waiter_id = run AND is_child AND status <> 'told' AND (numbers IS NULL OR epoch = ANY (numbers))
        RETURNING run_id
    )
    SELECT array_agg(run_id) INTO v_asked FROM asked;
    RETURN v_asked;
END $$;

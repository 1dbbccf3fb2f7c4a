-- Dispatches a job by its handler's name, with that handler's options, and returns its id.
-- A job whose options have templates waits, at a cost of 0, until a worker has filled them.
CREATE OR REPLACE FUNCTION queuety.dispatch(name text, payload text DEFAULT '{}')
RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    v_handler queuety.handlers;
    v_spec jsonb;
    v_id bigint;
BEGIN
    SELECT * INTO v_handler FROM queuety.handlers AS h WHERE h.name = dispatch.name AND NOT h.is_step;
    IF NOT FOUND THEN
        RAISE undefined_object USING
            MESSAGE = format('no job handler named %L is known', name),
            HINT = 'Open an app that declares it, or run "queuety migrate" on that app.';
    END IF;
    IF octet_length(payload) > 64 * 1024 * 1024 THEN
        RAISE program_limit_exceeded USING MESSAGE = 'the payload is larger than the limit of 64 MiB';
    END IF;
    v_spec := v_handler.options - 'concurrency_group' - 'cost_units' - 'rate_units'
        || '{"is_unfilled": true, "cost_units": 0, "rate_units": 0}';
    v_id := (queuety.add_jobs(
        jsonb_build_array(CASE WHEN v_handler.is_templated THEN v_spec
                ELSE jsonb_build_object('rate_units', v_handler.options -> 'cost_units') || v_handler.options END
            || jsonb_build_object('handler', name, 'backoff', (v_handler.options -> 'backoff')::text,
                'priority', queuety.priority_rank(v_handler.options ->> 'priority'))),
        jsonb_build_array(jsonb_build_array(1, coalesce(payload, 'null')::json::text))))[1];
    IF v_handler.is_templated THEN
        PERFORM queuety.notify_due(0);
    ELSE
        PERFORM queuety.notify_workers('j', v_id::text);
    END IF;
    RETURN v_id;
END $$;

CREATE OR REPLACE FUNCTION queuety.dispatch(name text, payload json)
RETURNS bigint LANGUAGE sql AS $$ SELECT queuety.dispatch(name, payload::text) $$;

CREATE OR REPLACE FUNCTION queuety.dispatch(name text, payload jsonb)
RETURNS bigint LANGUAGE sql AS $$ SELECT queuety.dispatch(name, payload::text) $$;

-- Dispatches a job by its handler's name, with that handler's options, and returns its id.
-- A job whose options have templates waits until a worker has filled them.
CREATE OR REPLACE FUNCTION queuety.dispatch(name text, payload text DEFAULT '{}')
RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    v_handler queuety.handlers;
    v_spec jsonb;
    v_account text;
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
    v_spec := v_handler.options || jsonb_build_object(
        'handler', name, 'backoff', (v_handler.options -> 'backoff')::text,
        'priority', queuety.priority_rank(v_handler.options ->> 'priority'));
    IF v_spec ? 'batch' THEN
        v_spec := v_spec || '{"is_item": true}';
    END IF;
    IF v_spec ?| '{ordered_by, debounce}' THEN
        v_spec := v_spec || queuety.key_fields(name, v_spec, coalesce(payload, 'null')::json, v_handler.defaults::json);
    END IF;
    IF v_handler.is_templated THEN
        -- A key belongs to its account, so a job that has one can't wait for a worker to fill the account in.
        IF v_spec ?& '{account, unique_key}' THEN
            v_account := queuety.fill_key(v_spec ->> 'account', coalesce(payload, 'null')::json, v_handler.defaults::json);
        END IF;
        -- It shows no group, no account and no units until they are known.
        v_spec := v_spec - 'concurrency_group'
            || jsonb_build_object('account', v_account, 'is_unfilled', true, 'cost_units', 0, 'rate_units', 0);
    ELSE
        v_spec := jsonb_build_object('rate_units', v_spec -> 'cost_units') || v_spec;
        IF v_spec -> 'uses' <> '[]' THEN
            v_spec := v_spec || jsonb_build_object(
                'uses_groups', jsonb_path_query_array(v_spec, '$.uses[*][0]'),
                'uses_units', jsonb_path_query_array(v_spec, '$.uses[*][1]'));
        END IF;
    END IF;
    payload := coalesce(payload, 'null')::json::text;
    RETURN (CASE WHEN v_spec ? 'unique_key' THEN queuety.add_keyed_jobs(
            jsonb_build_array(v_spec), ARRAY[payload], '{1}', ARRAY[v_spec ->> 'unique_key'], ARRAY[v_spec ->> 'order_key'])
        ELSE queuety.add_jobs(jsonb_build_array(v_spec), ARRAY[payload]) END)[1];
END $$;

CREATE OR REPLACE FUNCTION queuety.dispatch(name text, payload json)
RETURNS bigint LANGUAGE sql AS $$ SELECT queuety.dispatch(name, payload::text) $$;

CREATE OR REPLACE FUNCTION queuety.dispatch(name text, payload jsonb)
RETURNS bigint LANGUAGE sql AS $$ SELECT queuety.dispatch(name, payload::text) $$;

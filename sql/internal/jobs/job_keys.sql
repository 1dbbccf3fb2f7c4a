-- The keys of a job that is dispatched from SQL. Other templates can wait for a worker, but a key can't: a later
-- dispatch would overtake the job meanwhile. These give the same texts as `Recipe` in jobs/job.py.

-- Fills a template such as 'customer:{order.customer}' from the payload, or else from the handler's defaults.
CREATE FUNCTION queuety.fill_key(template text, payload json, defaults json)
RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    v_key text := '';
    v_part text;
    v_path text[];
    v_value json;
BEGIN
    FOR v_part IN SELECT parts[1] FROM regexp_matches(template, '\{\{|\}\}|\{[^{}]*\}|[^{}]+', 'g') AS parts LOOP
        IF v_part IN ('{{', '}}') THEN
            v_part := left(v_part, 1);
        ELSIF starts_with(v_part, '{') THEN
            v_path := regexp_split_to_array(btrim(v_part, '{} '), '\s*\.\s*');
            v_value := CASE WHEN payload -> v_path[1] IS NULL THEN defaults ELSE payload END #> v_path;
            IF v_value IS NULL OR json_typeof(v_value) <> 'string' AND v_value::text !~ '^-?\d+$' THEN
                RAISE invalid_parameter_value USING
                    MESSAGE = format('the template %L needs a string or an integer for %s', template, v_part);
            END IF;
            v_part := v_value #>> '{}';
        END IF;
        v_key := v_key || v_part;
    END LOOP;
    IF length(v_key) NOT BETWEEN 1 AND 255 THEN
        RAISE invalid_parameter_value USING MESSAGE = format('the template %L must give 1 to 255 characters', template);
    END IF;
    RETURN v_key;
END $$;

-- The same for equal arguments, whether or not they spell out their defaults.
CREATE FUNCTION queuety.digest_arguments(payload jsonb, defaults jsonb)
RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF jsonb_typeof(payload) = 'object' THEN
        payload := payload - ARRAY(SELECT key FROM jsonb_each(defaults) WHERE payload -> key = value);
    END IF;
    RETURN encode(sha256(convert_to(queuety.sorted_json(payload), 'UTF8')), 'hex');
END $$;

-- JSON with sorted keys and no spaces.
CREATE FUNCTION queuety.sorted_json(document jsonb)
RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN CASE jsonb_typeof(document)
        WHEN 'object' THEN (
            SELECT concat('{', string_agg(to_jsonb(key)::text || ':' || queuety.sorted_json(value), ',' ORDER BY key COLLATE "C"), '}')
            FROM jsonb_each(document))
        WHEN 'array' THEN (
            SELECT concat('[', string_agg(queuety.sorted_json(value), ',' ORDER BY ordinality), ']')
            FROM jsonb_array_elements(document) WITH ORDINALITY)
        ELSE document::text END;
END $$;

-- The fields of a job_spec that follow from a handler's ordered_by or debounce.
CREATE FUNCTION queuety.key_fields(handler text, options jsonb, payload json, defaults json)
RETURNS jsonb LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    v_debounce jsonb := options -> 'debounce';
    v_key text;
BEGIN
    IF v_debounce IS NULL THEN
        RETURN jsonb_build_object('order_key', 'key:' || queuety.fill_key(options ->> 'ordered_by', payload, defaults));
    END IF;
    v_key := 'debounce:' || CASE WHEN v_debounce ->> 'key' IS NULL THEN queuety.digest_arguments(payload::jsonb, defaults::jsonb)
        ELSE queuety.fill_key(v_debounce ->> 'key', payload, defaults) END;
    RETURN jsonb_build_object(
        'unique_key', v_key, 'order_key', v_key || ':' || handler, 'is_debounced', true,
        'delay', v_debounce -> 'seconds', 'max_wait', v_debounce -> 'max_wait');
END $$;

-- What many jobs can share: all of a new row but its payload and its place in a run. `Spec` is its twin.
CREATE TYPE queuety.job_spec AS (
    handler text, queue text, priority smallint, max_attempts integer, timeout double precision,
    cost_units bigint, rate_units bigint, backoff text, concurrency_group text, concurrency_limit integer,
    uses_groups text[], uses_units bigint[], delay double precision, run_at timestamptz, after_id bigint,
    unique_key text, role text, step_name text, trace text, is_unfilled boolean,
    account text, tags text, parent_run_id bigint, is_cleanup boolean,
    order_key text, is_debounced boolean, max_wait double precision, is_item boolean
);

-- Inserts one job for each payload, and returns their ids in order. Every new job is made here.
--
-- `specs` is a JSON list of job_spec. The other arrays run beside `payloads`, which is never empty, and each may be left out.
-- `spec_numbers` says which spec a job has, counting from 1. It is needed if there are several.
-- `unique_keys` and `order_keys` replace the keys in the specs, so that jobs which differ only in those can share one.
-- A caller that passes `notifies => false` must wake the workers itself.
--
-- The plan is pinned, because PostgreSQL would otherwise plan the insert again for every call.
CREATE FUNCTION queuety.add_jobs(
    specs jsonb, payloads text[], spec_numbers integer[] DEFAULT NULL, run_ids bigint[] DEFAULT NULL,
    epochs integer[] DEFAULT NULL, indexes integer[] DEFAULT NULL, ids bigint[] DEFAULT NULL,
    notifies boolean DEFAULT true, unique_keys text[] DEFAULT NULL, order_keys text[] DEFAULT NULL
) RETURNS bigint[] LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    v_now timestamptz := queuety.now();
    v_ids_are_safe boolean := queuety.make_ids_safe();
    v_spec_count integer := jsonb_array_length(specs);
    v_spec queuety.job_spec;
    v_specs queuety.job_spec[];
    v_soonest timestamptz;
    v_has_pending boolean := false;
    v_order_keys text[];
    v_lowest_id bigint;
BEGIN
    FOR k IN 1 .. v_spec_count LOOP
        v_spec := jsonb_populate_record(NULL::queuety.job_spec, specs -> (k - 1));
        IF v_spec.delay IS NOT NULL THEN
            v_spec.run_at := v_now + v_spec.delay * interval '1 second';
        END IF;
        IF v_spec.order_key IS NOT NULL THEN
            v_order_keys := v_order_keys || v_spec.order_key;
        ELSIF v_spec.is_unfilled OR v_spec.run_at IS NOT NULL THEN
            v_soonest := least(v_soonest, coalesce(v_spec.run_at, v_now));
        ELSE
            v_has_pending := true;
        END IF;
        -- The last spec, which is usually the only one, stays in v_spec. Fields are read faster from there than from an array.
        EXIT WHEN k = v_spec_count;
        v_specs[k] := v_spec;
    END LOOP;

    IF ids IS NULL THEN
        FOR k IN 1 .. cardinality(payloads) LOOP
            ids[k] := nextval('queuety.job_ids');
        END LOOP;
        v_lowest_id := ids[1];
    ELSE
        v_lowest_id := (SELECT min(id) FROM unnest(ids) AS id);
    END IF;

    INSERT INTO queuety.jobs (
        id, created_at, status, payload, run_id, epoch, index,
        handler, queue, priority, max_attempts, timeout, cost_units, rate_units, backoff, concurrency_group,
        concurrency_limit, uses_groups, uses_units, run_at, after_id, unique_key, role, step_name, trace,
        account, tags, parent_run_id, is_cleanup, requested_run_at, order_key, is_debounced, batch_key)
    SELECT ids[k], v_now,
        CASE WHEN (s).is_unfilled THEN 'unfilled' WHEN (s).order_key IS NOT NULL THEN 'in_line'
            WHEN (s).run_at IS NULL THEN 'pending' ELSE 'scheduled' END,
        payloads[k], run_ids[k], epochs[k], indexes[k],
        (s).handler, (s).queue, (s).priority, (s).max_attempts, (s).timeout, (s).cost_units, (s).rate_units,
        (s).backoff, (s).concurrency_group, (s).concurrency_limit, (s).uses_groups, (s).uses_units, (s).run_at,
        (s).after_id, coalesce(unique_keys[k], (s).unique_key), (s).role, (s).step_name, (s).trace,
        (s).account, (s).tags::jsonb, (s).parent_run_id, (s).is_cleanup, CASE WHEN (s).delay IS NULL THEN (s).run_at END,
        coalesce(order_keys[k], (s).order_key), (s).is_debounced, queuety.batch_key(s, run_ids[k])
    -- OFFSET 0 keeps the subquery apart, so that a job's spec is looked up once, and not once for each column.
    FROM (SELECT k, coalesce(v_specs[spec_numbers[k]], v_spec) AS s FROM generate_subscripts(payloads, 1) AS k OFFSET 0) AS given;

    IF notifies AND v_has_pending THEN
        PERFORM queuety.notify_workers('j', v_lowest_id::text);
    END IF;
    IF v_order_keys IS NOT NULL THEN
        PERFORM queuety.note_keys(coalesce(order_keys, v_order_keys));
    END IF;
    IF v_soonest IS NOT NULL THEN
        PERFORM queuety.notify_due(extract(epoch FROM v_soonest - v_now));
    END IF;
    RETURN ids;
END $$;

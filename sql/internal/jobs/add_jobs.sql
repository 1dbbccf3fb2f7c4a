CREATE TYPE queuety.job_spec AS (
    handler text, queue text, priority smallint, max_attempts integer, timeout double precision,
    cost_units bigint, rate_units bigint, backoff text, concurrency_group text, concurrency_limit integer,
    delay double precision, run_at timestamptz, after_id bigint, unique_key text, role text,
    step_name text, trace text, is_unfilled boolean
);

-- Inserts jobs, each of which names its options by their position in `specs`, and returns their ids
-- in order. A job of a run names its move, and is left out if `run_ids` has 0 for that. A job may
-- bring its id.
CREATE FUNCTION queuety.add_jobs(specs jsonb, jobs jsonb, run_ids bigint[] DEFAULT NULL)
RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    v_now timestamptz := queuety.now();
    v_specs queuety.job_spec[] := ARRAY(SELECT jsonb_populate_recordset(NULL::queuety.job_spec, specs));
    v_ids bigint[];
    v_due timestamptz;
    v_is_safe boolean := queuety.make_ids_safe();
BEGIN
    WITH added AS (
        INSERT INTO queuety.jobs AS j (
            id, created_at, status, run_at, payload, run_id, epoch, index, handler, queue, priority,
            max_attempts, timeout, cost_units, rate_units, backoff, concurrency_group, concurrency_limit,
            after_id, unique_key, role, step_name, trace)
        SELECT coalesce(id, nextval('queuety.job_ids')), v_now,
            CASE WHEN (spec).is_unfilled THEN 'unfilled' WHEN due IS NULL THEN 'pending' ELSE 'scheduled' END,
            due, payload, run_id, epoch, index, (spec).handler, (spec).queue, (spec).priority,
            (spec).max_attempts, (spec).timeout, (spec).cost_units, (spec).rate_units, (spec).backoff,
            (spec).concurrency_group, (spec).concurrency_limit, (spec).after_id, (spec).unique_key,
            (spec).role, (spec).step_name, (spec).trace
        FROM (
            SELECT v_specs[(job ->> 0)::integer] AS spec, job ->> 1 AS payload,
                run_ids[(job ->> 2)::integer] AS run_id, (job ->> 3)::integer AS epoch,
                (job ->> 4)::integer AS index, (job ->> 5)::bigint AS id
            FROM jsonb_array_elements(jobs) AS job OFFSET 0
        ) AS given,
        LATERAL (SELECT coalesce((spec).run_at, v_now + (spec).delay * interval '1 second') AS due) AS timing
        WHERE run_id IS DISTINCT FROM 0
        RETURNING j.id, j.run_at
    )
    SELECT array_agg(id), min(run_at) INTO v_ids, v_due FROM added;
    IF v_due IS NOT NULL THEN
        PERFORM queuety.notify_due(extract(epoch FROM v_due - v_now));
    END IF;
    RETURN v_ids;
END $$;

-- Adds one job, unless an unfinished one has its unique key. Returns the id of either.
CREATE FUNCTION queuety.add_unique_job(specs jsonb, jobs jsonb)
RETURNS bigint LANGUAGE plpgsql SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    v_id bigint;
BEGIN
    FOR attempt IN 1 .. 100 LOOP
        SELECT id INTO v_id FROM queuety.jobs
        WHERE handler = specs -> 0 ->> 'handler' AND unique_key = specs -> 0 ->> 'unique_key'
            AND unique_key IS NOT NULL AND stop_reason IS NULL;
        EXIT WHEN FOUND;
        BEGIN
            v_id := (queuety.add_jobs(specs, jobs))[1];
            EXIT;
        EXCEPTION WHEN unique_violation THEN
            -- Under an older snapshot than the winner's, no further look would find it.
            IF current_setting('transaction_isolation') <> 'read committed' OR attempt = 100 THEN
                RAISE serialization_failure USING MESSAGE = 'a concurrent transaction dispatched this unique job';
            END IF;
        END;
    END LOOP;
    RETURN v_id;
END $$;

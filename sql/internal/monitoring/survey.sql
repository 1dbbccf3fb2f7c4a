-- What the views count. A function that reads a table runs as its owner, so that a role that can only
-- read the views can call it. Counts stop at a cap, so that no backlog makes them slow.

-- A view that calls a volatile function can't be merged into the query that reads it.
CREATE FUNCTION queuety.stable_now()
RETURNS timestamptz LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN queuety.now();
END $$;

-- The limits and the use of any number of scopes. A claim's own functions are made for a few at a time.
CREATE FUNCTION queuety.survey_scopes(keys text[])
RETURNS SETOF queuety.scope LANGUAGE plpgsql STABLE SECURITY DEFINER ROWS 20
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := queuety.now();
BEGIN
    FOR k IN 1 .. cardinality(keys) BY 500 LOOP
        RETURN QUERY SELECT * FROM unnest(queuety.find_usage(queuety.find_limits(keys[k : k + 499], v_now), v_now));
    END LOOP;
END $$;

-- The scopes that have a limit of their own or are in use. A pattern ends in its star. `search`, in lower case, is a part
-- of the name. Of the scopes that have a limit and are idle, only the first `most_idle` by name are given.
CREATE FUNCTION queuety.survey_keys(search text DEFAULT NULL, most_idle integer DEFAULT NULL)
RETURNS text[] LANGUAGE plpgsql STABLE SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := queuety.now();
BEGIN
    RETURN ARRAY(
        WITH RECURSIVE rated (scope) AS (
            SELECT min(scope) FROM queuety.rate_spans
            UNION ALL
            SELECT (SELECT min(scope) FROM queuety.rate_spans WHERE scope > rated.scope) FROM rated WHERE scope IS NOT NULL
        ), found AS (
            SELECT scope || CASE WHEN is_pattern THEN '*' ELSE '' END AS scope,
                NOT is_pattern AND coalesce(paused_until <= v_now, true) AS is_idle
            FROM queuety.limits
            WHERE num_nonnulls(declared_budget, live_budget, declared_rates, live_rates) > 0 OR paused_until > v_now
            UNION ALL SELECT scope, false FROM queuety.active_units(true)
            UNION ALL SELECT scope, false FROM queuety.live_reservations WHERE expires_at > v_now
            UNION ALL SELECT scope, false FROM rated WHERE (SELECT queuety.steady_now()) < (
                SELECT expires_at FROM queuety.rate_spans WHERE scope = rated.scope ORDER BY ends_at DESC LIMIT 1)
        ), matching AS (
            SELECT * FROM found WHERE scope IS NOT NULL AND queuety.has_text(search, substr(scope, strpos(scope, ':') + 1))
                AND NOT (starts_with(scope, 'queue:') AND queuety.is_permit_queue(substr(scope, 7)))
        )
        SELECT scope FROM matching WHERE NOT is_idle
        UNION (SELECT scope FROM matching WHERE is_idle ORDER BY split_part(scope, ':', 1) DESC, scope LIMIT most_idle));
END $$;

-- The queues that have pending jobs.
CREATE FUNCTION queuety.survey_queues()
RETURNS text[] LANGUAGE plpgsql STABLE SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_queues text[] := '{}';
    v_queue text := '';
BEGIN
    LOOP
        v_queue := (queuety.list_lanes(ARRAY[queuety.range_from(v_queue || E'\x02')], 1))[1].queue;
        EXIT WHEN v_queue IS NULL;
        CONTINUE WHEN queuety.is_permit_queue(v_queue);
        v_queues := v_queues || v_queue;
    END LOOP;
    RETURN v_queues;
END $$;

-- The pending jobs of each queue's first lanes, lane by lane. A last row with no handler stands for the
-- rest of a queue that has more lanes. `job_id` is the lane's head.
CREATE FUNCTION queuety.survey_lanes() RETURNS TABLE (
    queue text, priority smallint, concurrency_group text, handler text, job_id bigint, jobs bigint,
    is_capped boolean, since timestamptz
) LANGUAGE plpgsql STABLE SECURITY DEFINER ROWS 20
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_queues text[] := queuety.survey_queues();
    v_share integer := greatest(1, cardinality(v_queues));
    v_most_lanes integer := greatest(4, 100 / v_share);
    v_most_jobs integer := least(10000, greatest(100, 50000 / v_share));
    v_lanes queuety.lane[];
    v_lane queuety.lane;
    v_left integer;
    v_cap integer;
BEGIN
    FOREACH queue IN ARRAY v_queues LOOP
        v_lanes := queuety.list_lanes(ARRAY[queuety.range_under(queue)], v_most_lanes);
        v_left := v_most_jobs;
        FOREACH v_lane IN ARRAY v_lanes LOOP
            v_cap := greatest(v_left, 100);
            SELECT count(*) INTO jobs FROM (
                SELECT FROM queuety.pending_jobs WHERE lane = v_lane.key AND place >= v_lane.head LIMIT v_cap + 1
            ) AS counted;
            is_capped := jobs > v_cap;
            jobs := least(jobs, v_cap);
            v_left := v_left - jobs;
            SELECT id, due_at INTO job_id, since FROM queuety.pending_jobs WHERE lane = v_lane.key AND place = v_lane.head;
            priority := v_lane.priority;
            handler := v_lane.handler;
            concurrency_group := coalesce(v_lane.concurrency_group, v_lane.uses_groups[1]);
            RETURN NEXT;
        END LOOP;
        CONTINUE WHEN cardinality(v_lanes) < v_most_lanes;
        v_cap := greatest(v_left, 100);
        RETURN QUERY
        SELECT survey_lanes.queue, NULL::smallint, NULL, NULL, NULL::bigint, least(count(*), v_cap), count(*) > v_cap, min(due_at)
        FROM (
            SELECT due_at FROM queuety.pending_jobs
            WHERE lane > v_lane.key AND lane < survey_lanes.queue || E'\x02' LIMIT v_cap + 1
        ) AS rest HAVING count(*) > 0;
    END LOOP;
END $$;

-- The jobs that are in no lane and not running, from the first 10,000 of each kind that match the search. `kind` is a
-- status of the jobs table, or 'backoff', 'debounce', 'due' or 'buried'. If a kind is capped, any queue may have more of it.
-- Oversized jobs are counted by group, because each group has a limit of its own to raise. Jobs in line are
-- counted by their key, because each key has a job of its own in the way.
CREATE FUNCTION queuety.survey_parked(search text DEFAULT NULL) RETURNS TABLE (
    kind text, queue text, concurrency_group text, handler text, job_id bigint, jobs bigint, is_capped boolean,
    since timestamptz, ordered_by text
) LANGUAGE plpgsql STABLE SECURITY DEFINER ROWS 20
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
#variable_conflict use_column
DECLARE
    v_cap constant integer := 10000;
    v_now timestamptz := queuety.now();
BEGIN
    RETURN QUERY
    WITH matching AS NOT MATERIALIZED (
        SELECT status, queue, coalesce(concurrency_group, uses_groups[1]) AS concurrency_group, handler, id, created_at,
            run_at, after_id, attempts, order_key, is_debounced
        FROM queuety.jobs
        WHERE queuety.has_text(search, VARIADIC ARRAY[queue, concurrency_group, handler, queuety.ordered_by(order_key)] || uses_groups)
    )
    SELECT kind, queue::text, (CASE WHEN kind = 'oversized' OR search IS NOT NULL THEN concurrency_group END)::text,
        handler::text, min(id), count(*), sum(count(*)) OVER (PARTITION BY source) >= v_cap, min(since),
        (CASE WHEN kind = 'in_line' THEN queuety.ordered_by(order_key) END)::text
    FROM (
        (SELECT 'scheduled' AS source, order_key, queue, concurrency_group, handler, id,
            CASE WHEN run_at <= v_now THEN run_at ELSE created_at END AS since,
            CASE WHEN after_id IS NOT NULL THEN 'blocked' WHEN run_at <= v_now THEN 'due'
                WHEN attempts > 0 THEN 'backoff' WHEN is_debounced THEN 'debounce' ELSE 'scheduled' END AS kind
        FROM matching WHERE status = 'scheduled' ORDER BY run_at LIMIT v_cap)
        UNION ALL
        (SELECT 'blocked', order_key, queue, concurrency_group, handler, id, created_at, 'blocked' FROM matching
        WHERE after_id IS NOT NULL AND status = 'blocked' ORDER BY after_id LIMIT v_cap)
        UNION ALL
        (SELECT 'unfilled', order_key, queue, concurrency_group, handler, id, created_at, 'unfilled' FROM matching
        WHERE status = 'unfilled' ORDER BY run_at LIMIT v_cap)
        UNION ALL
        (SELECT 'in_line', order_key, queue, concurrency_group, handler, id, created_at,
            CASE WHEN run_at IS NULL OR run_at <= v_now THEN 'in_line' WHEN is_debounced THEN 'debounce' ELSE 'scheduled' END
        FROM matching WHERE order_key IS NOT NULL AND status = 'in_line' ORDER BY order_key, id LIMIT v_cap)
        UNION ALL
        (SELECT 'oversized', order_key, queue, concurrency_group, handler, id, created_at, 'oversized' FROM matching
        WHERE status = 'oversized' AND NOT queuety.is_permit_queue(queue) ORDER BY run_at LIMIT v_cap)
        UNION ALL
        (SELECT 'buried', order_key, queue, concurrency_group, handler, id, finished_at, 'buried' FROM queuety.finished_jobs
        WHERE status = 'buried' AND search IS NULL ORDER BY id DESC LIMIT v_cap)
    ) AS found
    GROUP BY source, kind, queue, 3, handler, 9;
END $$;

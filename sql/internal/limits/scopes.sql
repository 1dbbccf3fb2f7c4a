-- A scope is a queue, a group or a handler, with its limits and its use.
CREATE TYPE queuety.scope AS (
    key text COLLATE "C",
    -- From find_limits
    budget bigint,
    rates jsonb,
    paused_until timestamptz,
    has_pattern boolean,            -- whether any of its limits could come from a pattern
    counts_jobs boolean,            -- whether a concurrency limit needs `active_jobs`
    -- From find_usage
    active_jobs bigint,
    active_units numeric,
    free_units bigint,              -- of its budget; NULL with none
    free_rate bigint,               -- of the rate that has the least left; NULL with none
    smallest_rate bigint,
    span_count bigint,              -- its rows in rate_spans
    reservations queuety.reservation[],
    -- What a claim has yet to store
    started_rate bigint,
    to_reserve queuety.reservation,
    is_given_up boolean             -- whether the worker's reservation is to be deleted
);

-- The limits of each scope. A live setting wins over a declared one of the same name; then an exact
-- name wins over a pattern, and a longer pattern over a shorter.
CREATE FUNCTION queuety.find_limits(keys text[], at timestamptz)
RETURNS queuety.scope[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_scopes queuety.scope[] := '{}';
    v_scope queuety.scope;
    v_limit record;
    v_first integer;
BEGIN
    v_scope.active_jobs := 0;
    v_scope.active_units := 0;
    v_scope.started_rate := 0;
    FOR k IN 1 .. cardinality(keys) LOOP
        v_scope.key := keys[k];
        v_scopes[k] := v_scope;
    END LOOP;
    FOR v_limit IN
        SELECT scope, is_pattern, coalesce(live_budget, declared_budget) AS budget,
            coalesce(live_rates, declared_rates) AS rates, CASE WHEN paused_until > at THEN paused_until END AS paused_until
        FROM (
            SELECT * FROM queuety.limits WHERE is_pattern
            UNION ALL
            SELECT * FROM queuety.limits WHERE NOT is_pattern AND scope = ANY (keys)
        ) AS found
        ORDER BY is_pattern DESC, length(scope)
    LOOP
        v_first := CASE WHEN v_limit.is_pattern THEN 1 ELSE array_position(keys, v_limit.scope) END;
        FOR k IN v_first .. CASE WHEN v_limit.is_pattern THEN cardinality(keys) ELSE v_first END LOOP
            CONTINUE WHEN NOT starts_with(keys[k], v_limit.scope);
            v_scope := v_scopes[k];
            v_scope.budget := coalesce(v_limit.budget, v_scope.budget);
            v_scope.rates := coalesce(v_limit.rates, v_scope.rates);
            v_scope.paused_until := greatest(v_limit.paused_until, v_scope.paused_until);
            v_scope.has_pattern := v_scope.has_pattern OR v_limit.is_pattern;
            v_scope.free_units := v_scope.budget;
            v_scopes[k] := v_scope;
        END LOOP;
    END LOOP;
    RETURN v_scopes;
END $$;

CREATE FUNCTION queuety.keys_of(scopes queuety.scope[])
RETURNS text[] LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    v_keys text[] := '{}';
BEGIN
    FOR k IN 1 .. cardinality(scopes) LOOP
        v_keys[k] := (scopes[k]).key;
    END LOOP;
    RETURN v_keys;
END $$;

-- Each scope's position in the array, by its key. JSON is the only map that PL/pgSQL has.
CREATE FUNCTION queuety.number_scopes(scopes queuety.scope[])
RETURNS jsonb LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    v_pairs text[] := '{}';
BEGIN
    FOR k IN 1 .. cardinality(scopes) LOOP
        v_pairs[2 * k - 1] := (scopes[k]).key;
        v_pairs[2 * k] := k;
    END LOOP;
    RETURN jsonb_object(v_pairs);
END $$;

-- What the processing jobs hold of each queue and group: the one aggregate by which budgets are enforced.
-- A job that names its concurrency_group in `uses` too holds both amounts, and is one job.
--
-- Leaving out the queues saves most of the work while thousands of jobs run that name no group. It is plain SQL, so
-- that the planner merges it into the query that calls it.
CREATE FUNCTION queuety.active_units(with_queues boolean)
RETURNS TABLE (scope text, jobs bigint, units numeric) LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN is_queue THEN 'queue:' ELSE 'group:' END || name AS scope,
        count(*) FILTER (WHERE entry < 1 OR name IS DISTINCT FROM concurrency_group) AS jobs, sum(units) AS units
    FROM (
        SELECT entry, entry = -1 AS is_queue, concurrency_group,
            CASE entry WHEN -1 THEN queue WHEN 0 THEN concurrency_group ELSE uses_groups[entry] END AS name,
            CASE WHEN entry < 1 THEN cost_units ELSE uses_units[entry] END AS units
        FROM (
            -- Entry -1 of a job is its queue, entry 0 is its concurrency group, and the rest are the groups in `uses`.
            SELECT queue, concurrency_group, cost_units, uses_groups, uses_units,
                generate_series(CASE WHEN with_queues THEN -1 ELSE 0 END, coalesce(cardinality(uses_groups), 0)) AS entry
            FROM queuety.active_jobs
            WHERE (with_queues OR concurrency_group IS NOT NULL OR uses_groups IS NOT NULL) AND holds_units
        ) AS entries
    ) AS held
    WHERE name IS NOT NULL GROUP BY is_queue, name
$$;

-- Adds each scope's use to its limits: what is processing, what has started under its rates, and what is reserved.
-- A claim calls this after it has locked the scopes, so that the snapshot holds every claim that went before.
CREATE FUNCTION queuety.find_usage(scopes queuety.scope[], at timestamptz)
RETURNS queuety.scope[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_numbers jsonb := queuety.number_scopes(scopes);
    v_needs_active boolean := false;
    v_has_queues boolean := false;
    v_has_rates boolean := false;
    v_steady_now timestamptz;
    v_can_reserve text[];
    v_scope queuety.scope;
    v_row record;
    k integer;
BEGIN
    FOREACH v_scope IN ARRAY scopes LOOP
        v_needs_active := v_needs_active OR v_scope.budget IS NOT NULL OR v_scope.counts_jobs IS NOT false;
        v_has_queues := v_has_queues OR starts_with(v_scope.key, 'queue:');
        v_has_rates := v_has_rates OR v_scope.rates IS NOT NULL;
        CONTINUE WHEN v_scope.budget IS NULL AND v_scope.rates IS NULL;
        v_can_reserve := v_can_reserve || v_scope.key;
    END LOOP;

    IF v_needs_active THEN
        FOR v_row IN SELECT (v_numbers ->> scope)::integer AS number, jobs, units FROM queuety.active_units(v_has_queues) LOOP
            CONTINUE WHEN v_row.number IS NULL;
            v_scope := scopes[v_row.number];
            v_scope.active_jobs := v_row.jobs;
            v_scope.active_units := v_row.units;
            v_scope.free_units := v_scope.budget - least(v_row.units, v_scope.budget);
            scopes[v_row.number] := v_scope;
        END LOOP;
    END IF;

    IF v_has_rates THEN
        v_steady_now := queuety.steady_now();
        FOR v_row IN
            SELECT s.ordinality AS number, w.* FROM unnest(scopes) WITH ORDINALITY AS s, LATERAL (
                SELECT greatest(0, min(units - used)) AS free, min(units) AS smallest, max(span_count) AS span_count
                FROM queuety.rate_windows(s.key, s.rates, v_steady_now)
            ) AS w WHERE s.rates IS NOT NULL
        LOOP
            v_scope := scopes[v_row.number];
            v_scope.free_rate := v_row.free;
            v_scope.smallest_rate := v_row.smallest;
            v_scope.span_count := v_row.span_count;
            scopes[v_row.number] := v_scope;
        END LOOP;
    END IF;

    IF v_can_reserve IS NOT NULL THEN
        FOR v_row IN SELECT * FROM queuety.find_reservations(v_can_reserve, at) LOOP
            k := v_numbers ->> v_row.scope;
            scopes[k].reservations := v_row.reservations;
        END LOOP;
    END IF;
    RETURN scopes;
END $$;

-- A row of the view budget_usage, which describes each column.
CREATE TYPE queuety.budget_reading AS (
    kind text COLLATE "C", name text COLLATE "C", is_pattern boolean, budget bigint, active_units numeric,
    reserved_units numeric, active_jobs bigint, concurrency_limit integer, rate bigint, rate_per double precision,
    rate_used numeric, rate_reserved numeric, reserved_for bigint[], is_paused boolean, paused_until timestamptz,
    declared_budget bigint, live_budget bigint, declared_rate bigint, live_rate bigint, rates json
);

-- The limits and the use of these scopes. The view asks for every scope, and a page only for those that it shows.
CREATE FUNCTION queuety.survey_budgets(keys text[])
RETURNS SETOF queuety.budget_reading LANGUAGE plpgsql STABLE SECURITY DEFINER ROWS 20
SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    v_steady_now timestamptz := queuety.steady_now();
BEGIN
    RETURN QUERY
    SELECT split_part(s.key, ':', 1), substr(s.key, strpos(s.key, ':') + 1), coalesce(l.is_pattern, false), s.budget,
        s.active_units, held.units, s.active_jobs, g.concurrency_limit, fullest.units, fullest.per,
        coalesce(fullest.used, 0), held.rate_units,
        held.job_ids, s.paused_until IS NOT NULL, nullif(s.paused_until, 'infinity'),
        l.declared_budget, l.live_budget, (l.declared_rates -> 0 -> 'units')::bigint, (l.live_rates -> 0 -> 'units')::bigint,
        fullest.all_rates
    FROM queuety.survey_scopes(keys) AS s
    LEFT JOIN queuety.limits AS l ON l.scope || CASE WHEN l.is_pattern THEN '*' ELSE '' END = s.key
    LEFT JOIN (
        SELECT 'group:' || concurrency_group AS key, max(concurrency_limit) AS concurrency_limit
        FROM queuety.active_jobs GROUP BY concurrency_group
    ) AS g ON g.key = s.key
    LEFT JOIN LATERAL (
        SELECT units, per, used, json_agg(json_build_object('units', units, 'per', per, 'used', used)) OVER () AS all_rates
        FROM queuety.rate_windows(s.key, s.rates, v_steady_now) ORDER BY used / units DESC, per LIMIT 1
    ) AS fullest ON true
    CROSS JOIN LATERAL (
        SELECT coalesce(sum(cost_units), 0) AS units, coalesce(sum(rate_units), 0) AS rate_units,
            coalesce(array_agg(job_id ORDER BY priority, made_at), '{}') AS job_ids
        FROM unnest(s.reservations)
    ) AS held;
END $$;

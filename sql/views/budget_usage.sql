CREATE OR REPLACE VIEW queuety.budget_usage AS
SELECT split_part(s.key, ':', 1) AS kind, substr(s.key, strpos(s.key, ':') + 1) AS name,
    coalesce(l.is_pattern, false) AS is_pattern, s.budget, s.active_units, held.units AS reserved_units,
    s.active_jobs, g.concurrency_limit, s.rate, s.per AS rate_per, s.rate_used, held.rate_units AS rate_reserved,
    held.job_ids AS reserved_for, s.paused_until IS NOT NULL AS is_paused,
    nullif(s.paused_until, 'infinity') AS paused_until, l.declared_budget, l.live_budget, l.declared_rate, l.live_rate
FROM queuety.survey_scopes(queuety.survey_keys()) AS s
LEFT JOIN queuety.limits AS l ON l.scope || CASE WHEN l.is_pattern THEN '*' ELSE '' END = s.key
LEFT JOIN (
    SELECT 'group:' || concurrency_group AS key, max(concurrency_limit) AS concurrency_limit
    FROM queuety.active_jobs GROUP BY concurrency_group
) AS g ON g.key = s.key
CROSS JOIN LATERAL (
    SELECT coalesce(sum(cost_units), 0) AS units, coalesce(sum(rate_units), 0) AS rate_units,
        coalesce(array_agg(job_id), '{}') AS job_ids
    FROM unnest(s.reservations)
) AS held;

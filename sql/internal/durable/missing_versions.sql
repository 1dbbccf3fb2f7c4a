-- Says that `holder` has only other versions of a run's durable function, and what to do. NULL is no version.
CREATE FUNCTION queuety.describe_missing_version(function_name text, version text, holder text, versions text[])
RETURNS text LANGUAGE sql STABLE AS $$
    SELECT format(
        'The run began with %s of %s, but %s %s. Deploy the code that it began with as @app.durable(name=%2$s%5$s, or cancel the run.',
        coalesce('version ' || to_json(version), 'no version'), to_json(function_name), holder,
        coalesce('only ' || (
            SELECT string_agg(coalesce('version ' || to_json(other), 'the one with no version'), ' and ' ORDER BY other NULLS FIRST)
            FROM (SELECT DISTINCT unnest(versions)) AS distinct_versions (other)
        ), 'no function of that name'),
        coalesce(', version=' || to_json(version) || ')', ') with no version='))
$$;

-- The definitions of durable functions of which live workers have only other versions. This is worked out as it is
-- read, since no worker ever claims the job of such a body. A function's handler is `name`, or else `name@version`.
CREATE VIEW queuety.missing_versions AS
SELECT d.hash, own.handler, queuety.describe_missing_version(d.name, d.version, 'live workers have', live.versions) AS why
FROM queuety.definitions AS d
CROSS JOIN LATERAL (SELECT concat_ws('@', d.name, d.version) AS handler) AS own
CROSS JOIN LATERAL (
    SELECT array_agg(nullif(substr(known, length(d.name) + 2), '')) AS versions
    FROM queuety.workers AS w, unnest(w.handlers) AS known
    WHERE w.status = 'working' AND w.lease_until > (SELECT queuety.stable_now()) AND starts_with(known || '@', d.name || '@')
        -- This is tested first, so the handlers are not gone through one by one while all is well.
        AND NOT EXISTS (
            SELECT FROM queuety.workers WHERE status = 'working' AND lease_until > (SELECT queuety.stable_now()) AND own.handler = ANY (handlers))
) AS live
WHERE d.is_durable AND live.versions IS NOT NULL;

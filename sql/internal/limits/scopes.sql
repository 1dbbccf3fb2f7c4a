CREATE TYPE queuety.reservation AS (job_id bigint, priority smallint, cost_units bigint, rate_units bigint);

-- A scope's limits, and its use.
CREATE TYPE queuety.scope AS (
    key text COLLATE "C", budget bigint, rate bigint, per double precision, paused_until timestamptz,
    active_jobs bigint, active_units numeric, rate_used numeric, rate_total numeric,
    reservations queuety.reservation[]
);

-- The limits of each scope. A live setting wins over a declared one of the same name; then an exact
-- name wins over a pattern, and a longer pattern over a shorter.
CREATE FUNCTION queuety.find_limits(keys text[], at timestamptz)
RETURNS queuety.scope[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_scopes queuety.scope[];
    v_scope queuety.scope := ROW(NULL, NULL, NULL, NULL, NULL, 0, 0, 0, 0, NULL);
    v_limit record;
    k integer;
BEGIN
    FOR k IN 1 .. cardinality(keys) LOOP
        v_scope.key := keys[k];
        v_scopes[k] := v_scope;
    END LOOP;
    FOR v_limit IN
        SELECT scope, is_pattern, coalesce(live_budget, declared_budget) AS budget,
            coalesce(live_rate, declared_rate) AS rate, coalesce(live_per, declared_per) AS per,
            CASE WHEN paused_until > at THEN paused_until END AS paused_until
        FROM (
            SELECT * FROM queuety.limits WHERE is_pattern
            UNION ALL
            SELECT * FROM queuety.limits WHERE NOT is_pattern AND scope = ANY (keys)
        ) AS found
        ORDER BY is_pattern DESC, length(scope)
    LOOP
        k := CASE WHEN v_limit.is_pattern THEN 1 ELSE array_position(keys, v_limit.scope) END;
        FOR k IN k .. CASE WHEN v_limit.is_pattern THEN cardinality(keys) ELSE k END LOOP
            CONTINUE WHEN NOT starts_with(keys[k], v_limit.scope);
            v_scope := v_scopes[k];
            v_scope.budget := coalesce(v_limit.budget, v_scope.budget);
            v_scope.rate := coalesce(v_limit.rate, v_scope.rate);
            v_scope.per := coalesce(v_limit.per, v_scope.per);
            v_scope.paused_until := greatest(v_limit.paused_until, v_scope.paused_until);
            v_scopes[k] := v_scope;
        END LOOP;
    END LOOP;
    RETURN v_scopes;
END $$;

-- Adds the processing jobs and their cost to each scope, in one aggregate. A claim calls this after it
-- has locked the scopes, so that the snapshot holds every claim that went before.
CREATE FUNCTION queuety.find_active(scopes queuety.scope[], keys text[])
RETURNS queuety.scope[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_row record;
    k integer;
BEGIN
    FOR v_row IN
        SELECT coalesce('queue:' || queue, 'group:' || concurrency_group) AS key, count(*) AS jobs,
            sum(cost_units) AS units
        FROM queuety.active_jobs GROUP BY GROUPING SETS (queue, concurrency_group)
        HAVING coalesce('queue:' || queue, 'group:' || concurrency_group) = ANY (keys)
    LOOP
        k := array_position(keys, v_row.key);
        scopes[k].active_jobs := v_row.jobs;
        scopes[k].active_units := v_row.units;
    END LOOP;
    RETURN scopes;
END $$;

-- Adds all of each scope's use to its limits: what is active, what is reserved, and its rate's window.
CREATE FUNCTION queuety.find_usage(scopes queuety.scope[], keys text[], at timestamptz)
RETURNS queuety.scope[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_scope queuety.scope;
    v_row record;
    k integer;
BEGIN
    scopes := queuety.find_active(scopes, keys);
    FOR v_row IN
        SELECT scope, ROW(job_id, priority, cost_units, rate_units)::queuety.reservation AS reservation
        FROM queuety.live_reservations WHERE scope = ANY (keys) AND expires_at > at
        ORDER BY priority, made_at, worker_id
    LOOP
        k := array_position(keys, v_row.scope);
        scopes[k].reservations := (scopes[k]).reservations || v_row.reservation;
    END LOOP;

    FOR k IN 1 .. cardinality(keys) LOOP
        CONTINUE WHEN (scopes[k]).rate IS NULL;
        v_scope := scopes[k];
        v_scope.rate_total := coalesce((
            SELECT s.total FROM queuety.rate_starts AS s WHERE s.scope = v_scope.key
            ORDER BY s.at DESC, s.total DESC LIMIT 1), 0);
        v_scope.rate_used := v_scope.rate_total - coalesce((
            SELECT s.total - s.units FROM queuety.rate_starts AS s
            WHERE s.scope = v_scope.key AND s.at > find_usage.at - v_scope.per * interval '1 second'
            ORDER BY s.at, s.total LIMIT 1), v_scope.rate_total);
        scopes[k] := v_scope;
    END LOOP;
    RETURN scopes;
END $$;

-- When a scope that refused a job for its rate or a pause will next have room.
CREATE FUNCTION queuety.frees_at(s queuety.scope, refusal queuety.refusal, at timestamptz)
RETURNS timestamptz LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF refusal.reason LIKE '%paused' THEN
        RETURN nullif(s.paused_until, 'infinity');
    ELSIF refusal.reason LIKE '%rate' THEN
        RETURN s.per * interval '1 second' + coalesce((
            SELECT r.at FROM queuety.rate_starts AS r
            WHERE r.scope = s.key AND r.at > frees_at.at - s.per * interval '1 second'
                AND r.total >= s.rate_total + refusal.reserved + refusal.needed - s.rate
            ORDER BY r.at, r.total LIMIT 1), at);
    END IF;
    RETURN NULL;
END $$;

CREATE FUNCTION queuety.is_limited(s queuety.scope)
RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT coalesce(s.budget, s.rate) IS NOT NULL OR s.paused_until IS NOT NULL
$$;

-- Adds to each rate's window what a claim admitted, which is how its scopes differ from `before`.
CREATE FUNCTION queuety.record_starts(scopes queuety.scope[], before queuety.scope[], at timestamptz)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_scope queuety.scope;
BEGIN
    FOR k IN 1 .. cardinality(scopes) LOOP
        v_scope := scopes[k];
        CONTINUE WHEN v_scope.rate IS NULL OR v_scope.rate_total = (before[k]).rate_total;
        INSERT INTO queuety.rate_starts VALUES (v_scope.key, at, v_scope.rate_total - (before[k]).rate_total,
            v_scope.rate_total, at + v_scope.per * interval '1 second');
    END LOOP;
END $$;

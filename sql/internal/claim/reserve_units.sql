-- Rewrites a worker's reservations from the refusals of its claim, most deserving first. The caller
-- holds the scopes' locks.
CREATE FUNCTION queuety.reserve_units(worker bigint, keys text[], refusals queuety.refusal[], at timestamptz)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_expiry timestamptz := at + interval '3 seconds';  -- three polls
    v_refusal queuety.refusal;
    v_held record;
    v_reserved_jobs text[] := '{}';
    v_own_scopes text[] := '{}';
    v_own_priorities smallint[] := '{}';
    v_jobs bigint[];
    k integer;
BEGIN
    FOREACH v_refusal IN ARRAY refusals LOOP
        v_jobs := v_jobs || v_refusal.job_id;
    END LOOP;
    FOR v_held IN SELECT * FROM queuety.live_reservations WHERE scope = ANY (keys) AND expires_at > at LOOP
        v_refusal := refusals[array_position(v_jobs, v_held.job_id)];
        IF v_held.worker_id = worker AND v_refusal.reason IS NOT NULL THEN
            -- A job keeps its group's units while it waits for its queue's, but never the other way
            -- round, so two jobs can't each hold what the other needs.
            IF v_refusal.scope <> v_held.scope AND v_refusal.reason <> 'queue_budget' OR v_refusal.cost_units IS NULL THEN
                DELETE FROM queuety.reservations WHERE scope = v_held.scope AND worker_id = worker;
                CONTINUE;
            ELSIF v_held.expires_at < v_expiry - interval '0.5 seconds' OR v_held.cost_units <> v_refusal.cost_units THEN
                UPDATE queuety.reservations SET expires_at = v_expiry, cost_units = v_refusal.cost_units
                WHERE scope = v_held.scope AND worker_id = worker;
            END IF;
        END IF;
        v_reserved_jobs := v_reserved_jobs || (v_held.job_id || v_held.scope);
        IF v_held.worker_id = worker THEN
            v_own_scopes := v_held.scope || v_own_scopes;
            v_own_priorities := v_held.priority || v_own_priorities;
        END IF;
    END LOOP;

    FOREACH v_refusal IN ARRAY refusals LOOP
        CONTINUE WHEN v_refusal.cost_units IS NULL OR v_refusal.job_id || v_refusal.scope = ANY (v_reserved_jobs);
        k := array_position(v_own_scopes, v_refusal.scope);
        CONTINUE WHEN v_own_priorities[k] <= v_refusal.priority;
        INSERT INTO queuety.reservations
        VALUES (v_refusal.scope, worker, v_refusal.job_id, v_refusal.priority, v_refusal.cost_units,
            v_refusal.rate_units, at, v_expiry)
        ON CONFLICT (scope, worker_id) DO UPDATE SET
            job_id = excluded.job_id, priority = excluded.priority, cost_units = excluded.cost_units,
            rate_units = excluded.rate_units, made_at = excluded.made_at, expires_at = excluded.expires_at;
        v_own_scopes := v_refusal.scope || v_own_scopes;
        v_own_priorities := v_refusal.priority || v_own_priorities;
    END LOOP;
END $$;

-- Cursors that start a worker's next walk at the jobs for which it holds a queue's units. In a band too
-- wide for one claim it would otherwise lose sight of them, while their units keep all others waiting.
CREATE FUNCTION queuety.reserved_cursors(worker bigint, keys text[], at timestamptz)
RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT coalesce(jsonb_object_agg(j.band, j.band || coalesce(j.concurrency_group, '')), '{}')
        FROM queuety.live_reservations AS r, LATERAL (
            SELECT queue || E'\x01' || priority::text AS band, concurrency_group
            FROM queuety.jobs WHERE id = r.job_id OFFSET 0
        ) AS j
        WHERE r.scope = ANY (keys) AND starts_with(r.scope, 'queue:') AND r.worker_id = worker AND r.expires_at > at);
END $$;

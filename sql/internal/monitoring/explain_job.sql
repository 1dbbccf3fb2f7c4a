-- Why an unfinished job is not running, by the checks that a claim makes. It runs as its owner, so
-- that a role that can only read the views can call it.
CREATE FUNCTION queuety.explain_job(
    job_id bigint, OUT reason text, OUT detail text, OUT scope text, OUT used numeric, OUT reserved numeric,
    OUT allowed bigint, OUT needed numeric, OUT until timestamptz
) LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := queuety.now();
    j record;
    v_keys text[];
    v_scopes queuety.scope[];
    s queuety.scope;
    r queuety.refusal;
    v_name text;
    w record;
BEGIN
    SELECT status, handler, queue, concurrency_group, concurrency_limit, priority, cost_units, rate_units, run_at,
        after_id, attempts, is_suspect
    INTO j FROM queuety.jobs WHERE id = job_id;
    IF j.status IN ('scheduled', 'blocked') AND j.run_at > v_now THEN
        reason := CASE WHEN j.attempts > 0 THEN 'backoff' ELSE 'scheduled' END;
        until := j.run_at;
        detail := 'it is due in ' || queuety.in_words(j.run_at - v_now);
        RETURN;
    ELSIF j.status IN ('scheduled', 'blocked') AND queuety.is_unfinished(j.after_id, NULL) THEN
        reason := 'after';
        detail := format('it waits for job %s to finish', j.after_id);
        RETURN;
    END IF;

    v_keys := ARRAY['handler:' || j.handler, coalesce('group:' || j.concurrency_group, ''), 'queue:' || j.queue];
    v_scopes := queuety.find_usage(queuety.find_limits(v_keys, v_now), v_keys, v_now);
    r := queuety.check_admission(v_scopes, job_id, j.priority, j.concurrency_limit, 1, j.cost_units, j.rate_units);
    -- The jobs of a dead worker keep their units until another worker takes them back. If no worker is left to do
    -- that, the cure is a worker and not a larger budget.
    IF r.reason IN ('queue_budget', 'group_budget', 'group_limit') AND EXISTS (SELECT FROM queuety.active_jobs)
        AND NOT EXISTS (SELECT FROM queuety.workers WHERE status <> 'stopped' AND lease_until > v_now)
    THEN
        r := NULL;
    END IF;
    IF r.reason IS NOT NULL THEN
        s := v_scopes[array_position(v_keys, r.scope)];
        v_name := regexp_replace(r.scope, ':', ' ');
        SELECT r.scope, r.used, r.reserved, r.allowed, r.needed INTO scope, used, reserved, allowed, needed;
        reason := CASE WHEN r.reason LIKE 'oversized%' THEN 'oversized' ELSE r.reason END;
        until := queuety.frees_at(s, r, v_now);
        detail := CASE
            WHEN r.reason = 'oversized_cost' THEN format('%s has a whole budget of %s units; this job needs %s', v_name, allowed, needed)
            WHEN r.reason = 'oversized_rate_units' THEN format(
                '%s has a whole rate of %s units per %s seconds; this job needs %s', v_name, allowed, s.per, needed)
            WHEN r.reason LIKE '%paused' THEN format('%s is paused', v_name)
                || coalesce(' for another ' || queuety.in_words(until - v_now), '')
            WHEN r.reason = 'group_limit' THEN format('%s has %s of %s jobs running', v_name, used, allowed)
            ELSE CASE WHEN r.reason LIKE '%rate'
                THEN format('%s has started %s of %s units in the last %s seconds', v_name, used, allowed, s.per)
                ELSE format('%s has %s of %s units in use', v_name, used, allowed) END
                || CASE WHEN reserved > 0 THEN format(', and %s reserved for jobs ahead of it', reserved) ELSE '' END
                || format('; this job needs %s', needed)
        END;
        RETURN;
    END IF;

    -- Of the workers that have its handler, the one nearest to starting it speaks for all.
    SELECT k.id, k.concurrency, k.deferrals -> j.handler AS deferral, a.running >= k.concurrency AS is_full,
        j.is_suspect AND a.has_suspect AS has_suspect
    INTO w FROM queuety.workers AS k, LATERAL (
        SELECT count(*) AS running, count(*) FILTER (WHERE is_suspect) > 0 AS has_suspect
        FROM queuety.active_jobs WHERE worker_id = k.id
    ) AS a
    WHERE k.status = 'working' AND k.lease_until > v_now AND j.handler = ANY (k.handlers)
        AND (k.queues IS NULL OR j.queue = ANY (k.queues))
    ORDER BY k.deferrals ? j.handler, 4, 5 LIMIT 1;
    IF NOT FOUND THEN
        reason := 'no_worker';
        detail := format('no live worker has the handler %s and serves the queue %s', j.handler, j.queue);
    ELSIF j.status = 'unfilled' THEN
        reason := 'unfilled';
        detail := 'a worker is about to fill in its templates';
    ELSIF w.is_full THEN
        reason := 'no_slot';
        detail := format('every worker that can run it is full; worker %s runs %s of %s jobs', w.id, w.concurrency, w.concurrency);
    ELSIF w.deferral IS NOT NULL THEN
        reason := w.deferral ->> 0;
        detail := format('worker %s %s', w.id, w.deferral ->> 1);
    ELSIF w.has_suspect THEN
        reason := 'suspect';
        detail := 'workers have died under it, so it waits for one that runs no other such job';
    ELSE
        reason := 'ready';
        detail := 'nothing holds it back; it waits for its turn';
    END IF;
END $$;

CREATE FUNCTION queuety.in_words(span interval)
RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN s < 120 THEN round(s, 1) || ' seconds' WHEN s < 7200 THEN round(s / 60) || ' minutes'
        WHEN s < 172800 THEN round(s / 3600, 1) || ' hours' ELSE round(s / 86400, 1) || ' days' END
    FROM extract(epoch FROM span) AS s
$$;

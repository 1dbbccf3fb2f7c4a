-- Why an unfinished job is not running, by the checks that a claim makes. It runs as its owner, so
-- that a role that can only read the views can call it.
CREATE FUNCTION queuety.explain_job(
    job_id bigint, OUT reason text, OUT detail text, OUT scope text, OUT used numeric, OUT reserved numeric,
    OUT allowed bigint, OUT needed numeric, OUT until timestamptz
) LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := queuety.now();
    j record;
    w record;
BEGIN
    SELECT status, handler, queue, run_at, after_id, attempts, is_suspect, declined_by, error, worker_id, order_key,
        is_debounced, batch_key, run_id
    INTO j FROM queuety.jobs WHERE id = job_id;
    IF j.status IN ('scheduled', 'blocked', 'in_line') AND j.run_at > v_now THEN
        reason := CASE WHEN j.attempts > 0 THEN 'backoff' WHEN j.is_debounced THEN 'debounce' ELSE 'scheduled' END;
        until := j.run_at;
        detail := 'it is due in ' || queuety.in_words(j.run_at - v_now)
            || CASE WHEN reason = 'debounce' THEN ', unless its key is dispatched again' ELSE '' END;
        RETURN;
    ELSIF j.status IN ('scheduled', 'blocked') AND queuety.is_unfinished(j.after_id, NULL) THEN
        reason := 'after';
        detail := format('it waits for job %s to finish', j.after_id);
        RETURN;
    END IF;

    IF j.status = 'in_line' THEN
        SELECT * INTO reason, detail FROM queuety.explain_order(job_id, j.order_key, j.is_debounced);
    ELSIF j.batch_key IS NOT NULL THEN
        SELECT * INTO detail, until FROM queuety.explain_batch(job_id, v_now);
        reason := CASE WHEN detail IS NOT NULL THEN 'batch' END;
    END IF;
    IF reason IS NOT NULL THEN
        RETURN;
    END IF;

    IF queuety.is_permit_queue(j.queue) AND NOT EXISTS (
        SELECT FROM queuety.workers WHERE queues[1] = j.queue AND id NOT IN (SELECT id FROM queuety.dead_workers)
    ) THEN
        reason := 'no_worker';
        detail := 'the process that asked for it has died';
        RETURN;
    END IF;

    IF j.run_id IS NOT NULL THEN
        SELECT 'needs_other_code', why INTO reason, detail FROM queuety.missing_versions
        WHERE hash = (SELECT definition FROM queuety.runs WHERE id = j.run_id) AND handler = j.handler;
        IF FOUND THEN
            RETURN;
        END IF;
    END IF;

    SELECT * INTO reason, detail, scope, used, reserved, allowed, needed, until FROM queuety.explain_refusal(job_id, v_now);
    -- The jobs of a dead worker keep their units until another worker takes them back. If no worker is left to do
    -- that, the cure is a worker and not a larger budget.
    IF reason IN ('queue_budget', 'group_budget', 'group_limit') AND NOT queuety.is_permit_queue(j.queue)
        AND NOT EXISTS (SELECT FROM queuety.workers WHERE NOT holds_permits AND id NOT IN (SELECT id FROM queuety.dead_workers))
        AND EXISTS (SELECT FROM queuety.dead_workers AS dead JOIN queuety.active_jobs ON worker_id = dead.id)
    THEN
        SELECT NULL, NULL, NULL, NULL, NULL INTO scope, used, reserved, allowed, needed;
    ELSIF reason IS NOT NULL THEN
        RETURN;
    END IF;

    -- Of the workers that have its handler, the one nearest to starting it speaks for all.
    SELECT k.id, k.concurrency, k.deferrals -> j.handler AS deferral, a.running >= k.concurrency AS is_full,
        j.is_suspect AND a.has_suspect AS has_suspect, coalesce(k.id = ANY (j.declined_by), false) AS has_declined
    INTO w FROM queuety.workers AS k, LATERAL (
        SELECT count(*) AS running, count(*) FILTER (WHERE is_suspect) > 0 AS has_suspect
        FROM queuety.active_jobs WHERE worker_id = k.id AND holds_units
    ) AS a
    WHERE k.status = 'working' AND k.lease_until > v_now AND j.handler = ANY (k.handlers)
        AND (k.queues IS NULL OR j.queue = ANY (k.queues))
    ORDER BY has_declined, k.deferrals ? j.handler, 4, 5 LIMIT 1;
    IF NOT FOUND THEN
        reason := 'no_worker';
        detail := format('no live worker has the handler %s and serves the queue %s', j.handler, j.queue);
    ELSIF w.has_declined THEN
        reason := 'needs_other_code';
        detail := j.error;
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

-- Asks admit_jobs about one job, as a claim would, and puts its refusal in words. All is NULL if the job is admitted.
CREATE FUNCTION queuety.explain_refusal(
    job_id bigint, at timestamptz, OUT reason text, OUT detail text, OUT scope text, OUT used numeric,
    OUT reserved numeric, OUT allowed bigint, OUT needed numeric, OUT until timestamptz
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_lanes queuety.lane[];
    v_candidates queuety.candidate[];
    v_scopes queuety.scope[];
    v_refusal queuety.refusal;
    s queuety.scope;
    v_name text;
    v_wait record;
BEGIN
    SELECT
        ARRAY[ROW(NULL, NULL, queue, priority, handler, concurrency_group, concurrency_limit, uses_groups, false, NULL, skips_reservations, NULL, NULL)::queuety.lane],
        ARRAY[ROW(1, id, ctid, id, cost_units, rate_units, uses_units, 0)::queuety.candidate]
    INTO v_lanes, v_candidates FROM queuety.jobs WHERE id = job_id;
    v_scopes := CASE WHEN FOUND THEN queuety.find_limited_scopes(v_lanes) END;
    IF v_scopes IS NULL THEN
        RETURN;
    END IF;
    v_scopes := queuety.find_usage(v_scopes, at);
    v_refusal := (queuety.admit_jobs(
        v_candidates, queuety.find_rules(v_lanes, v_scopes, NULL), NULL, 0, v_scopes, NULL, NULL, NULL)).refusals[1];
    IF v_refusal.reason IS NULL THEN
        RETURN;
    END IF;

    s := v_scopes[v_refusal.scope_number];
    scope := s.key;
    v_name := CASE WHEN queuety.is_permit_queue(substr(scope, 7)) THEN 'every queue' ELSE regexp_replace(scope, ':', ' ') END;
    reason := split_part(scope, ':', 1) || '_' || v_refusal.reason;
    used := 0;
    reserved := v_refusal.reserved;
    needed := v_refusal.needed;
    CASE v_refusal.reason
    WHEN 'oversized_cost' THEN
        reason := 'oversized';
        allowed := s.budget;
        detail := format('%s has a whole budget of %s units', v_name, allowed);
    WHEN 'oversized_rate' THEN
        reason := 'oversized';
        allowed := s.smallest_rate;
        detail := format('%s has a whole rate of %s units per %s seconds', v_name, allowed,
            (SELECT max(per) FROM queuety.rate_windows(scope, s.rates, at) WHERE units = allowed));
    WHEN 'paused' THEN
        allowed := 0;
        until := nullif(s.paused_until, 'infinity');
        detail := format('%s is paused', v_name) || coalesce(' for another ' || queuety.in_words(until - at), '');
        RETURN;
    WHEN 'limit' THEN
        used := s.active_jobs;
        allowed := (v_lanes[1]).concurrency_limit;
        detail := format('%s has %s of %s jobs running', v_name, used, allowed);
        RETURN;
    WHEN 'rate' THEN
        v_wait := queuety.find_rate_wait(s, reserved + needed);
        used := v_wait.used;
        allowed := v_wait.units;
        until := queuety.now() + v_wait.seconds * interval '1 second';
        detail := format('%s has started %s of %s units in the last %s seconds', v_name, used, allowed, v_wait.per);
    WHEN 'budget' THEN
        used := s.active_units;
        allowed := s.budget;
        detail := format('%s has %s of %s units in use', v_name, used, allowed);
    END CASE;
    detail := detail || CASE WHEN reserved > 0 THEN format(', and %s reserved for jobs ahead of it', reserved) ELSE '' END
        || format('; this %s needs %s', CASE WHEN queuety.is_permit_queue((v_lanes[1]).queue) THEN 'permit' ELSE 'job' END, needed);
END $$;

CREATE FUNCTION queuety.in_words(span interval)
RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN s < 120 THEN round(s, 1) || ' seconds' WHEN s < 7200 THEN round(s / 60) || ' minutes'
        WHEN s < 172800 THEN round(s / 3600, 1) || ' hours' ELSE round(s / 86400, 1) || ' days' END
    FROM extract(epoch FROM span) AS s
$$;

-- Moves jobs to history, and returns how many. `ids` is sorted, and the other arrays run beside it:
-- width_bucket finds a row's place in them, where a join would hang on the planner's stale statistics.
-- A job that was taken back has another claim, so its late outcome misses. With no `claims`, every
-- job is cancelled for the reason errors[1].
CREATE FUNCTION queuety.finish_jobs(
    ids bigint[], claims bigint[], statuses text[], results text[], errors text[], tracebacks text[],
    in_exchange boolean DEFAULT false, tells_waiters boolean DEFAULT true
) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    v_now timestamptz := queuety.now();
    v_count integer;
    v_lone boolean;
    v_order_keys text[];
BEGIN
    WITH gone AS (
        DELETE FROM queuety.jobs
        WHERE id = ANY (ids) AND (claims IS NULL OR claim = claims[width_bucket(id, ids)])
        RETURNING id, created_at, cost_units, rate_units, timeout, max_attempts, attempts, priority, handler, queue,
            payload, started_at, concurrency_group, concurrency_limit, run_id, epoch, index, role, step_name, backoff,
            after_id, CASE WHEN is_debounced IS NULL THEN unique_key END AS unique_key, order_key,
            -- Only a job that a person can retry or cancel, and that no later one replaces, holds its key while buried.
            CASE WHEN is_debounced IS NULL AND run_id IS NULL THEN order_key END AS kept_order_key,
            stop_reason, trace, uses_groups, uses_units, status = 'unfilled' AS is_unfilled,
            account, tags, parent_run_id, is_cleanup, CASE WHEN claims IS NULL THEN 1 ELSE width_bucket(id, ids) END AS k
    ), kept AS (
        INSERT INTO queuety.finished_jobs (
            id, created_at, finished_at, cost_units, rate_units, timeout, max_attempts, attempts, priority,
            status, handler, queue, payload, started_at, result, concurrency_group, concurrency_limit,
            run_id, epoch, index, role, step_name, backoff, after_id, unique_key, error, traceback, trace,
            uses_groups, uses_units, is_unfilled, account, tags, parent_run_id, is_cleanup, order_key)
        SELECT id, created_at, v_now, cost_units, rate_units, timeout, max_attempts,
            least(attempts, max_attempts), priority,
            CASE WHEN stop_reason IS NULL THEN coalesce(statuses[k], 'completed') ELSE 'cancelled' END,
            handler, queue, payload, started_at, CASE WHEN stop_reason IS NULL THEN results[k] END,
            concurrency_group, concurrency_limit, run_id, epoch, index, role, step_name, backoff, after_id,
            unique_key, coalesce(stop_reason, errors[k]), tracebacks[k], trace, uses_groups, uses_units, is_unfilled,
            account, tags, parent_run_id, is_cleanup, kept_order_key
        FROM gone
    )
    SELECT count(*), bool_or(run_id IS NULL), array_agg(order_key) FILTER (WHERE order_key IS NOT NULL)
    INTO v_count, v_lone, v_order_keys FROM gone;

    -- An exchange passes keys on at once, so that its own claim can take the next jobs.
    IF v_order_keys IS NOT NULL THEN
        PERFORM queuety.note_keys(CASE WHEN in_exchange THEN queuety.pass_keys(v_order_keys) ELSE v_order_keys END);
    END IF;
    IF v_lone AND tells_waiters AND queuety.may_have_waiters(in_exchange) THEN
        PERFORM queuety.notify_waiters('jobs', ids[1], ids[cardinality(ids)]);
    END IF;
    -- A dependent that this statement can't see yet is not blocked yet: promote_jobs finds it.
    IF EXISTS (SELECT FROM queuety.jobs WHERE after_id BETWEEN ids[1] AND ids[cardinality(ids)]) THEN
        UPDATE queuety.jobs SET status = 'scheduled' WHERE after_id = ANY (ids) AND status = 'blocked';
        PERFORM queuety.notify_due(0);
    END IF;
    RETURN v_count;
END $$;

-- Completes a job in its handler's own transaction. False if the job is no longer this claim's.
--
-- It leaves the waiters for the worker's next exchange to tell. Transactions that notify commit one at a time,
-- each with a sync of its own.
CREATE FUNCTION queuety.complete_job(job bigint, job_claim bigint, result text)
RETURNS boolean LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    PERFORM FROM queuety.live_claims WHERE job_id = job AND claim = job_claim FOR UPDATE;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    -- The handler's older snapshot may hide a dependent, so promote_jobs looks again after the commit.
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        INSERT INTO queuety.jobs_to_recheck VALUES (job) ON CONFLICT DO NOTHING;
    END IF;
    RETURN queuety.finish_jobs(ARRAY[job], ARRAY[job_claim], NULL, ARRAY[result], NULL, NULL, tells_waiters => false) = 1;
END $$;

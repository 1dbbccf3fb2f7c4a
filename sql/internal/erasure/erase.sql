-- The parts of app.erase(). Each takes a batch of ids, and is a transaction of its own.

-- Removes runs in any status, with all that they stored, and returns how many. An unfinished one is stopped where it
-- is. Its compensations don't run, since they would need the state that is being erased.
CREATE FUNCTION queuety.erase_runs(ids bigint[])
RETURNS integer LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    v_run record;
    v_unfinished bigint[];
    v_keys text[];
    v_count integer;
BEGIN
    PERFORM queuety.lock_run_deletion();
    SELECT array_agg(id) FILTER (WHERE finished_at IS NULL), array_agg(idempotency_key) INTO v_unfinished, v_keys
    FROM (SELECT id, finished_at, idempotency_key FROM queuety.runs WHERE id = ANY (ids) ORDER BY id FOR UPDATE) AS locked;

    -- A tree that stays gets back the units that these runs held for work under way.
    FOR v_run IN
        SELECT trees, (progress::jsonb ->> 'held_units')::bigint AS held_units FROM queuety.runs
        WHERE id = ANY (v_unfinished) AND trees IS NOT NULL AND progress::jsonb ? 'held_units' ORDER BY trees
    LOOP
        PERFORM queuety.count_in_trees(v_run.trees, 0, -v_run.held_units, 0, true);
    END LOOP;

    -- A running job outlasts its run, until its handler has stopped. It gets the run's owner, so that it is found then.
    PERFORM queuety.cancel_jobs(ARRAY(SELECT id FROM queuety.jobs WHERE run_id = ANY (ids)), 'it was erased');
    UPDATE queuety.jobs AS j SET (account, tags) = (SELECT account, tags FROM queuety.runs WHERE id = j.run_id)
    WHERE run_id = ANY (ids);

    IF v_unfinished IS NOT NULL THEN
        UPDATE queuety.runs SET status = 'cancelled', finished_at = queuety.now(), wake_at = NULL, deadline_at = NULL
        WHERE id = ANY (v_unfinished);
        DELETE FROM queuety.waits WHERE waiter_id = ANY (v_unfinished);
        PERFORM queuety.tell_waiters(v_unfinished), queuety.notify_due(0);
        PERFORM queuety.notify_waiters('runs', v_unfinished[1], v_unfinished[cardinality(v_unfinished)]);
    END IF;
    v_count := queuety.delete_runs(ids);
    DELETE FROM queuety.workflow_dispatch_keys WHERE idempotency_key = ANY (v_keys);
    RETURN v_count;
END $$;

-- Cancels jobs, and removes those that have stopped, with all that they stored. Returns how many it removed, and the
-- ids of those whose handlers are still running.
CREATE FUNCTION queuety.erase_jobs(ids bigint[], OUT erased integer, OUT running bigint[])
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    v_abandoned bigint[];
BEGIN
    PERFORM queuety.cancel_jobs(ids, 'it was erased');
    -- With no live worker, nobody else would ever finish the jobs of one that has died.
    v_abandoned := ARRAY(
        SELECT id FROM queuety.jobs AS j WHERE id = ANY (ids) AND stop_reason IS NOT NULL
            AND NOT EXISTS (SELECT FROM queuety.workers WHERE id = j.worker_id AND lease_until > queuety.now())
        ORDER BY id);
    IF v_abandoned <> '{}' THEN
        PERFORM queuety.finish_jobs(v_abandoned, NULL, '{cancelled}', NULL, NULL, NULL);
    END IF;
    erased := queuety.delete_jobs(ids);
    running := ARRAY(SELECT id FROM queuety.jobs WHERE id = ANY (ids));
END $$;

-- Empties the steps that named the account in a run of another owner, which has ended. The run keeps its own state.
CREATE FUNCTION queuety.erase_steps(ids bigint[])
RETURNS void LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    DELETE FROM queuety.chunks
    WHERE run_id = ANY (ARRAY(SELECT run_id FROM queuety.finished_jobs WHERE id = ANY (ids))) AND job_id = ANY (ids);
    DELETE FROM queuety.attachments WHERE owner_id = ANY (ids) AND kind <> 'run_artifact';
    UPDATE queuety.finished_jobs SET account = NULL, payload = 'null', result = CASE WHEN result IS NOT NULL THEN 'null' END,
        error = CASE WHEN error IS NOT NULL THEN 'it was erased' END, traceback = NULL, trace = NULL,
        concurrency_group = NULL, concurrency_limit = NULL, uses_groups = NULL, uses_units = NULL
    WHERE id = ANY (ids);
END $$;

-- Removes an account's balance and keys, and what was set for it or for a group of the same name. What an app declares
-- under that name stays, since it is code, and the name would have no limit without it.
CREATE FUNCTION queuety.erase_account(account_name text)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_meter bigint := (SELECT meter_id FROM queuety.accounts WHERE name = account_name);
BEGIN
    DELETE FROM queuety.meters WHERE id = v_meter;
    DELETE FROM queuety.accounts WHERE meter_id = v_meter;
    DELETE FROM queuety.account_readings WHERE meter_id = v_meter;
    DELETE FROM queuety.credit_keys WHERE account = account_name;
    DELETE FROM queuety.allowances WHERE NOT is_pattern AND NOT is_declared AND name = account_name;
    DELETE FROM queuety.limits
    WHERE NOT is_pattern AND scope = 'group:' || account_name AND num_nonnulls(declared_budget, declared_rates) = 0;
    DELETE FROM queuety.rate_spans WHERE scope = 'group:' || account_name;
    DELETE FROM queuety.reservations WHERE scope = 'group:' || account_name;
END $$;

CREATE TYPE queuety.settle_request AS (
    -- The plain jobs that completed, sorted by id. Each of the three is for unpack_list.
    completed_ids text, completed_claims text, completed_results text,
    stored_ids bigint[],    -- the plain jobs that their handlers' own transactions have completed, sorted
    outcomes jsonb,         -- a list of `outcome`, for the other jobs that move no run
    moves queuety.moves,    -- for commit_moves, with the outcomes that cause them
    oldest_claim bigint     -- the worker's new one, if it has changed
);

CREATE TYPE queuety.settle_reply AS (
    moved_runs bigint[],    -- with NULL in place of each move that was refused
    woken_runs bigint[],    -- other runs, which the moves have given something to do
    added_jobs bigint[]
);

-- How an attempt ended: Outcome in jobs/outcome.py.
CREATE TYPE queuety.outcome AS (
    id bigint, claim bigint, status text, result text, error text, traceback text, delay double precision, pause text,
    hook jsonb, declines_for_version boolean
);

-- Stores what a worker has finished. Each outcome names its claim, so one that comes late or twice changes nothing.
CREATE FUNCTION queuety.settle(worker bigint, request queuety.settle_request)
RETURNS queuety.settle_reply LANGUAGE plpgsql AS $$
DECLARE
    v_reply queuety.settle_reply;
    v_moves record;
    v_count integer;
BEGIN
    -- plpgsql calls a function faster in an assignment than with PERFORM, which needs a query plan.
    IF (request.moves).runs IS NOT NULL THEN
        v_moves := queuety.commit_moves(request.moves, false, true);
        v_reply := ROW(v_moves.run_ids, v_moves.woken, v_moves.added);
    END IF;
    IF request.completed_ids IS NOT NULL THEN
        v_count := queuety.finish_jobs(
            queuety.unpack_list(request.completed_ids)::bigint[], queuety.unpack_list(request.completed_claims)::bigint[],
            NULL, queuety.unpack_list(request.completed_results), NULL, NULL, in_exchange => true);
    END IF;
    IF request.stored_ids IS NOT NULL AND queuety.may_have_waiters(true) THEN
        PERFORM queuety.notify_waiters('jobs', request.stored_ids[1], request.stored_ids[cardinality(request.stored_ids)]);
    END IF;
    IF request.outcomes IS NOT NULL THEN
        PERFORM queuety.settle_jobs(request.outcomes);
    END IF;
    -- This comes after the outcomes, which can take long, because the renewal of the lease waits for this row.
    IF request.oldest_claim IS NOT NULL THEN
        UPDATE queuety.workers SET oldest_claim = request.oldest_claim WHERE id = worker;
    END IF;
    RETURN coalesce(v_reply, ROW(NULL, NULL, NULL)::queuety.settle_reply);
END $$;

-- Stores a list of `outcome`, sorted by job. Each ends its job, or puts it back in line.
CREATE FUNCTION queuety.settle_jobs(outcomes jsonb)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v record;
    v_outcome queuety.outcome;
    v_count integer;
BEGIN
    SELECT array_agg(id) FILTER (WHERE ends) AS ids, array_agg(claim) FILTER (WHERE ends) AS claims,
        array_agg(status) FILTER (WHERE ends) AS statuses, array_agg(result) FILTER (WHERE ends) AS results,
        array_agg(error) FILTER (WHERE ends) AS errors, array_agg(traceback) FILTER (WHERE ends) AS tracebacks,
        array_agg(id) FILTER (WHERE NOT ends) AS returning_ids, array_agg(o) FILTER (WHERE NOT ends) AS returns,
        array_agg(o) FILTER (WHERE hook IS NOT NULL OR pause IS NOT NULL OR status = 'decline') AS with_effects
    INTO v
    FROM jsonb_populate_recordset(NULL::queuety.outcome, outcomes) AS o,
        LATERAL (SELECT status IN ('completed', 'buried', 'cancelled') AS ends) AS kind;

    IF v.with_effects IS NOT NULL THEN
        FOREACH v_outcome IN ARRAY v.with_effects LOOP
            PERFORM queuety.apply_outcome_effects(v_outcome);
        END LOOP;
    END IF;
    IF v.returning_ids IS NOT NULL THEN
        PERFORM queuety.requeue_jobs(v.returning_ids, v.returns);
    END IF;
    IF v.ids IS NOT NULL THEN
        v_count := queuety.finish_jobs(v.ids, v.claims, v.statuses, v.results, v.errors, v.tracebacks);
    END IF;
END $$;

-- Adds the hook of a job that is being buried, notes who has declined a job, or makes the pause that one asked for.
CREATE FUNCTION queuety.apply_outcome_effects(outcome queuety.outcome)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_job record;
BEGIN
    SELECT claim, worker_id, queue, concurrency_group || uses_groups AS groups, stop_reason, trace, account,
        tags, parent_run_id INTO v_job
    FROM queuety.jobs WHERE id = outcome.id FOR UPDATE;
    IF v_job.claim IS DISTINCT FROM outcome.claim THEN
        RETURN;
    END IF;
    IF outcome.status = 'buried' THEN
        IF v_job.stop_reason IS NULL THEN
            PERFORM queuety.add_jobs(
                jsonb_build_array(outcome.hook || jsonb_build_object(
                    'queue', v_job.queue, 'trace', v_job.trace, 'account', v_job.account, 'tags', v_job.tags::text,
                    'parent_run_id', v_job.parent_run_id, 'is_cleanup', true)),
                ARRAY[format('{"job_id":%s}', outcome.id)]);
        END IF;
        RETURN;
    END IF;

    IF outcome.status = 'decline' THEN
        -- Workers that are gone are left out, so that the list can't grow for ever.
        UPDATE queuety.jobs SET declined_by = ARRAY(
            SELECT w.id FROM queuety.workers AS w
            WHERE w.id = ANY (declined_by || v_job.worker_id) OR outcome.declines_for_version
                AND w.handlers_digest = (SELECT handlers_digest FROM queuety.workers WHERE id = v_job.worker_id)
            ORDER BY w.id)
        WHERE id = outcome.id;
        PERFORM queuety.note_why_runs_wait(ARRAY(SELECT run_id FROM queuety.jobs WHERE id = outcome.id), NULL, ARRAY[outcome.error]);
    END IF;
    IF outcome.pause = 'queue' THEN
        PERFORM queuety.pause_scope('queue:' || v_job.queue, outcome.delay);
    ELSIF outcome.pause = 'group' THEN
        -- Nothing says which of its groups is the provider that asked for the pause. They are sorted, so that two
        -- workers lock their rows in the same order.
        PERFORM queuety.pause_scope('group:' || name, outcome.delay)
        FROM (SELECT DISTINCT name FROM unnest(v_job.groups) AS name WHERE name IS NOT NULL ORDER BY name) AS sorted;
    END IF;
END $$;

-- How a worker is doing. `handler_stats` has rows of handler_minutes, without the minute.
CREATE TYPE queuety.worker_report AS (
    status text, memory_bytes bigint, deferrals jsonb, handler_stats jsonb, handlers_digest text
);

CREATE TYPE queuety.maintenance_request AS (
    handlers text[],
    schedules text[],                               -- those that the worker's app declares
    seconds_since_reconnection double precision,    -- NULL if it has never lost its connection
    most_due_runs integer,
    skipped_runs bigint[],                          -- due runs that the worker has found it can't move for now
    report queuety.worker_report,
    held_jobs queuety.held_jobs,                    -- given every few seconds
    wants_profiles boolean
);

CREATE TYPE queuety.handler_profile AS (handler text, seconds double precision, peak_bytes bigint);

CREATE TYPE queuety.task_failure AS (task text, cause text);

CREATE TYPE queuety.maintenance_reply AS (
    database_time double precision,
    due_runs bigint[],
    cancelled_jobs bigint[],            -- those of the worker's own that it must stop
    has_due_schedules boolean,
    workers_have_changed boolean,       -- so it must be decided again which declarations hold
    has_unfilled_jobs boolean,
    next_due_in double precision,       -- seconds until the next job, timer or schedule is due
    rivals integer,                     -- the other workers that serve the same queues with the same handlers
    profiles queuety.handler_profile[],
    failures queuety.task_failure[]
);

-- What each worker does about once a second, and whenever something is due. First it does the tasks that SQL
-- can do alone, and then it tells the worker what is left for it.
CREATE FUNCTION queuety.maintain(worker bigint, request queuety.maintenance_request)
RETURNS queuety.maintenance_reply LANGUAGE plpgsql AS $$
DECLARE
    v_now timestamptz := queuety.now();
    v_reply queuety.maintenance_reply;
    v_task text;
    v_has_armed boolean;
    v_keys_due_in double precision;
    v_is_moving_timers boolean := false;
BEGIN
    -- Each task has a subtransaction, so that one which fails doesn't stop the others.
    FOREACH v_task IN ARRAY ARRAY['Taking back jobs', 'Starting due jobs', 'Watching awaited runs', 'Reporting'] LOOP
        BEGIN
            CASE v_task
            WHEN 'Taking back jobs' THEN
                PERFORM queuety.reap_dead_workers(worker, v_now, request.seconds_since_reconnection);
                IF request.held_jobs IS DISTINCT FROM NULL THEN
                    PERFORM queuety.release_unheld_jobs(worker, request.held_jobs, true);
                END IF;
            WHEN 'Starting due jobs' THEN
                -- After a step of the clock, no timer fires until all have been moved with it.
                v_is_moving_timers := queuety.move_timers();
                IF NOT v_is_moving_timers THEN
                    v_keys_due_in := queuety.pass_noted_keys();
                    PERFORM queuety.promote_jobs(v_now);
                END IF;
            WHEN 'Watching awaited runs' THEN
                v_has_armed := queuety.arm_waits();
                PERFORM queuety.uncount_rolled_back(false);
            WHEN 'Reporting' THEN
                IF request.report IS DISTINCT FROM NULL THEN
                    PERFORM queuety.store_report(worker, request.handlers, request.report, v_now);
                END IF;
            END CASE;
        EXCEPTION
            WHEN transaction_rollback OR lock_not_available THEN
                NULL;  -- Another transaction was in the way, and the next try will get through.
            WHEN OTHERS THEN
                v_reply.failures := v_reply.failures || ROW(v_task, SQLERRM)::queuety.task_failure;
        END;
    END LOOP;

    v_reply.database_time := date_part('epoch', v_now);
    v_reply.due_runs := CASE WHEN v_is_moving_timers THEN '{}' ELSE queuety.find_due_runs(v_now, request.most_due_runs, request.skipped_runs) END;
    v_reply.cancelled_jobs := ARRAY(
        SELECT id FROM queuety.jobs WHERE status = 'processing' AND worker_id = worker AND stop_reason IS NOT NULL
            AND claim >= (SELECT oldest_claim FROM queuety.workers WHERE id = worker));
    v_reply.has_unfilled_jobs := EXISTS (
        SELECT FROM queuety.jobs WHERE status = 'unfilled' AND handler = ANY (request.handlers));
    v_reply.has_due_schedules := queuety.has_due_schedules(request.schedules, v_now);
    v_reply.workers_have_changed := queuety.declaring_workers_have_changed(v_now);
    v_reply.next_due_in := date_part('epoch', least(
        CASE WHEN v_is_moving_timers THEN v_now END,
        v_now + v_keys_due_in * interval '1 second',
        (SELECT min(run_at) FROM queuety.jobs WHERE status = 'scheduled'),
        (SELECT min(least(wake_at, deadline_at)) FROM queuety.runs WHERE least(wake_at, deadline_at) > v_now),
        queuety.next_tick(request.schedules, v_now),
        -- New waits that are left are tried again at once, unless all of them were locked.
        (SELECT CASE WHEN v_has_armed THEN v_now ELSE v_now + interval '0.1 seconds' END
        FROM queuety.waits WHERE status = 'new' LIMIT 1)) - v_now);
    SELECT count(*) INTO v_reply.rivals FROM queuety.workers AS own, queuety.workers AS other
    WHERE own.id = worker AND other.id <> worker AND other.status = 'working' AND other.lease_until > v_now
        AND other.handlers_digest = own.handlers_digest AND other.queues IS NOT DISTINCT FROM own.queues;
    IF request.wants_profiles THEN
        v_reply.profiles := queuety.read_profiles(request.handlers, v_now);
    END IF;
    RETURN v_reply;
END $$;

CREATE FUNCTION queuety.is_unfinished(job_id bigint, run_id bigint)
RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT EXISTS (SELECT FROM queuety.jobs WHERE id = $1)
        OR EXISTS (SELECT FROM queuety.runs WHERE id = $2 AND finished_at IS NULL)
$$;

-- A running handler that has waited for `seconds`: for jobs or permits, and for runs.
CREATE TYPE queuety.handler_wait AS (
    job_id bigint, claim bigint, seconds double precision, jobs bigint[], runs bigint[], permits_held bigint[]
);

-- Stores what a worker's handlers wait for, and says whether that worker is to survey the waits of all.
--
-- A survey takes time for every wait, so only the oldest worker that keeps its row fresh makes one each second.
-- Another makes one only when it is asked to.
CREATE FUNCTION queuety.store_waits(worker bigint, own_waits jsonb)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    v_fresh_for constant interval := '2 seconds';
    v_now timestamptz := queuety.steady_now();
    v_was_asked boolean;
BEGIN
    IF own_waits = '[]' THEN
        DELETE FROM queuety.handler_waits WHERE worker_id = worker;
        RETURN false;
    END IF;
    SELECT must_survey INTO v_was_asked FROM queuety.handler_waits WHERE worker_id = worker;
    INSERT INTO queuety.handler_waits SELECT id, own_waits, v_now FROM queuety.workers WHERE id = worker
    ON CONFLICT (worker_id) DO UPDATE SET waits = excluded.waits, stored_at = excluded.stored_at, must_survey = false;
    RETURN v_was_asked IS TRUE
        OR NOT EXISTS (SELECT FROM queuety.handler_waits WHERE worker_id < worker AND stored_at > v_now - v_fresh_for);
END $$;

-- Has the workers of these jobs make a survey. A worker that this misses is asked again after the next survey.
CREATE FUNCTION queuety.ask_for_surveys(job_ids bigint[])
RETURNS void LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    UPDATE queuety.handler_waits SET must_survey = true WHERE worker_id = ANY (ARRAY(
        SELECT worker_id FROM queuety.handler_waits
        WHERE worker_id = ANY (ARRAY(SELECT worker_id FROM queuety.jobs WHERE id = ANY (job_ids))) FOR UPDATE SKIP LOCKED));
END $$;

-- The waits of all workers, with the work that those handlers hold or await, as the JSON of `Survey` in
-- worker/waiting/deadlocks.py.
CREATE FUNCTION queuety.survey_waits()
RETURNS json LANGUAGE plpgsql STABLE SET enable_seqscan = off SET jit = off AS $$
DECLARE
    v_waiters json;
    v_reservations json;
    v_ids bigint[];
BEGIN
    WITH waiters AS MATERIALIZED (
        SELECT w.*, date_part('epoch', stored_at) - w.seconds AS since, ARRAY(
            SELECT to_json(ARRAY[id]) FROM unnest(w.jobs) AS id
            UNION ALL
            SELECT to_json(queuety.find_work_of_run(id)) FROM unnest(w.runs) AS id
        ) AS awaits
        FROM queuety.handler_waits, jsonb_populate_recordset(NULL::queuety.handler_wait, waits) AS w
        WHERE queuety.holds_claim(w.job_id, w.claim)
    ), reserved AS MATERIALIZED (
        SELECT scope, array_agg(job_id) AS job_ids FROM queuety.live_reservations WHERE expires_at > queuety.now() GROUP BY scope
    )
    SELECT (SELECT json_agg(json_build_object('job_id', job_id, 'since', since, 'permits', permits_held, 'awaits', awaits)) FROM waiters),
        (SELECT json_object_agg(scope, job_ids) FROM reserved),
        ARRAY(
            SELECT unnest(job_id || permits_held) FROM waiters
            UNION SELECT json_array_elements_text(unnest(awaits))::bigint FROM waiters
            UNION SELECT unnest(job_ids) FROM reserved)
    INTO v_waiters, v_reservations, v_ids;
    RETURN json_build_object('waiters', coalesce(v_waiters, '[]'), 'reservations', coalesce(v_reservations, '{}'),
        'work', queuety.describe_work(queuety.with_jobs_before(v_ids)));
END $$;

-- Some of the jobs by which a run can get on, running ones first. None if a timer or a message will move it without them.
-- Adding nothing to `wake_at` hides it from the planner, so that it finds the runs by id and not by another index.
CREATE FUNCTION queuety.find_work_of_run(run bigint)
RETURNS bigint[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_runs bigint[] := queuety.find_runs_behind(run);
BEGIN
    IF EXISTS (SELECT FROM queuety.runs WHERE id = ANY (v_runs) AND wake_at + interval '0' IS NOT NULL)
        OR EXISTS (SELECT FROM queuety.inbox WHERE run_id = ANY (v_runs))
    THEN
        RETURN '{}';
    END IF;
    RETURN ARRAY(SELECT id FROM queuety.jobs_of_runs(v_runs) ORDER BY status <> 'processing', id LIMIT 200);
END $$;

-- What each of these unfinished jobs takes of budgets and concurrency limits, and where it must respect reservations.
CREATE FUNCTION queuety.describe_work(ids bigint[])
RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        WITH work AS MATERIALIZED (
            SELECT id, handler, status, after_id, queue, concurrency_group, concurrency_limit, cost_units, uses_groups,
                uses_units, skips_reservations, order_key, batch_id
            FROM queuety.jobs WHERE id = ANY (ids) AND stop_reason IS NULL
        ), amounts AS MATERIALIZED (
            SELECT id, scope COLLATE "C", sum(units) AS units FROM work, unnest(
                ARRAY['queue:' || queue, 'group:' || concurrency_group] || ARRAY(SELECT 'group:' || unnest(uses_groups)),
                ARRAY[cost_units, cost_units] || uses_units) AS taken (scope, units)
            WHERE scope IS NOT NULL GROUP BY 1, 2
        ), budgets AS MATERIALIZED (
            SELECT key, budget FROM unnest(queuety.find_limits(ARRAY(SELECT DISTINCT scope FROM amounts), queuety.now()))
        ), shares AS (
            SELECT id, 'the budget of ' || regexp_replace(scope, ':', ' ') AS "limit", units AS amount, budget AS allowed
            FROM amounts JOIN budgets ON key = scope WHERE budget IS NOT NULL
            UNION ALL
            SELECT id, 'the concurrency limit of ' || regexp_replace(scope, ':', ' '), 1,
                CASE WHEN scope = 'group:' || concurrency_group THEN concurrency_limit END
            FROM amounts JOIN work USING (id) WHERE starts_with(scope, 'group:')
        )
        SELECT coalesce(json_agg(json_build_object(
            'id', id, 'name', handler, 'is_running', status = 'processing',
            'behind', queuety.jobs_before(id, status, after_id, order_key), 'is_in_line', status = 'in_line',
            'batch', CASE WHEN status = 'processing' THEN batch_id END,
            'shares', coalesce(own.shares, '[]'),
            'yields_in', CASE WHEN status = 'pending' AND skips_reservations IS NULL THEN coalesce(used.scopes, '{}') ELSE '{}' END
        )), '[]')
        FROM work
        LEFT JOIN (SELECT id, json_agg(shares) AS shares FROM shares GROUP BY id) AS own USING (id)
        LEFT JOIN (SELECT id, array_agg(scope) AS scopes FROM amounts GROUP BY id) AS used USING (id));
END $$;

-- Lets these pending jobs use units that are reserved for others. That moves them to lanes of their own.
-- Appending '' hides the status from the planner, so that it finds the rows by id and not by another index.
CREATE FUNCTION queuety.let_skip_reservations(ids bigint[])
RETURNS void LANGUAGE plpgsql SET enable_seqscan = off AS $$
BEGIN
    UPDATE queuety.jobs SET skips_reservations = true WHERE id = ANY (ARRAY(
        SELECT id FROM queuety.jobs WHERE id = ANY (ids) AND status || '' = 'pending' FOR UPDATE SKIP LOCKED));
    PERFORM queuety.notify_workers('j', '0');
END $$;

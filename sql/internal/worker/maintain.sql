-- What each worker does about once a second, and whenever something is due. Returns what it must see to.
CREATE FUNCTION queuety.do_chores(worker bigint, own_handlers text[], chores jsonb)
RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    v_now timestamptz := queuety.now();
    v_recovered_at timestamptz := (SELECT max(ended_at) FROM queuety.recovery);
    -- After an outage, nobody is reaped until all have had a whole lease in which to renew.
    v_steady interval := least(
        v_now - greatest(pg_postmaster_start_time(), coalesce(v_recovered_at, v_now)),
        (chores ->> 'steady_for')::double precision * interval '1 second');
    v_woken bigint[];
    v_arm_at timestamptz;
BEGIN
    IF v_recovered_at IS NULL THEN
        INSERT INTO queuety.recovery VALUES (v_now);
    END IF;
    PERFORM queuety.reap_worker(id) FROM (
        SELECT id FROM queuety.workers
        WHERE lease_until < v_now AND id <> worker AND (lease < v_steady OR status = 'stopped')
        FOR UPDATE SKIP LOCKED
    ) AS dead;
    PERFORM queuety.promote_jobs(v_now);
    v_arm_at := CASE WHEN queuety.arm_waits() THEN v_now ELSE v_now + interval '0.1 seconds' END;
    PERFORM queuety.uncount_rolled_back(false);

    IF chores ? 'report' THEN
        UPDATE queuety.workers SET handlers = own_handlers, status = chores -> 'report' ->> 'status',
            memory_bytes = (chores -> 'report' ->> 'memory_bytes')::bigint, deferrals = chores -> 'report' -> 'deferrals'
        WHERE id = worker;
    END IF;
    IF chores ? 'stats' THEN
        INSERT INTO queuety.handler_minutes AS m
        SELECT date_trunc('minute', v_now), s.* FROM jsonb_to_recordset(chores -> 'stats') AS s (
            handler text, completed bigint, failed bigint, total_seconds double precision,
            longest_seconds double precision, waited_seconds double precision, peak_bytes bigint)
        ORDER BY handler
        ON CONFLICT (minute, handler) DO UPDATE SET
            completed = m.completed + excluded.completed, failed = m.failed + excluded.failed,
            total_seconds = m.total_seconds + excluded.total_seconds,
            longest_seconds = greatest(m.longest_seconds, excluded.longest_seconds),
            waited_seconds = m.waited_seconds + excluded.waited_seconds,
            peak_bytes = greatest(m.peak_bytes, excluded.peak_bytes);
    END IF;

    -- Runs that another transaction holds are left for later, so that they can't crowd out the rest.
    v_woken := ARRAY(
        SELECT id FROM queuety.runs WHERE least(wake_at, deadline_at) <= v_now
        ORDER BY least(wake_at, deadline_at) LIMIT 500 FOR NO KEY UPDATE SKIP LOCKED
    ) || ARRAY(SELECT DISTINCT run_id FROM queuety.inbox WHERE run_id > 0 ORDER BY run_id LIMIT 500);

    RETURN json_build_object(
        'chores_at', date_part('epoch', v_now),
        'due', v_woken,
        'stopped', ARRAY(
            SELECT id FROM queuety.jobs WHERE status = 'processing' AND worker_id = worker AND stop_reason IS NOT NULL
                AND claim >= (SELECT claim_floor FROM queuety.workers WHERE id = worker)),
        'has_unfilled', EXISTS (SELECT FROM queuety.jobs WHERE status = 'unfilled' AND handler = ANY (own_handlers)),
        'schedules', ARRAY(
            SELECT name FROM queuety.schedules WHERE chores -> 'schedules' ? name AND (
                next_at <= v_now OR is_buffered AND NOT queuety.is_unfinished(last_job_id, last_run_id))),
        'due_in', date_part('epoch', least(
            (SELECT min(run_at) FROM queuety.jobs WHERE status = 'scheduled'),
            (SELECT min(least(wake_at, deadline_at)) FROM queuety.runs WHERE least(wake_at, deadline_at) > v_now),
            (SELECT min(next_at) FROM queuety.schedules WHERE chores -> 'schedules' ? name AND next_at > v_now),
            (SELECT v_arm_at FROM queuety.waits WHERE status = 'new' LIMIT 1)) - v_now),
        'profiles', CASE WHEN chores ? 'wants_profiles' THEN (
            SELECT coalesce(json_object_agg(handler, json_build_array(seconds, bytes)), '{}') FROM (
                SELECT handler, max(longest_seconds) AS seconds, max(peak_bytes) AS bytes FROM queuety.handler_minutes
                WHERE minute > v_now - interval '1 hour' AND handler = ANY (own_handlers) GROUP BY handler
            ) AS recent) END);
END $$;

CREATE FUNCTION queuety.is_unfinished(job_id bigint, run_id bigint)
RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT EXISTS (SELECT FROM queuety.jobs WHERE id = $1)
        OR EXISTS (SELECT FROM queuety.runs WHERE id = $2 AND finished_at IS NULL)
$$;

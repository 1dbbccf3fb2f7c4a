-- Makes due jobs pending, a batch at a time. A job that waits for another is blocked, made pending or
-- cancelled here too, so that `after=` takes no lock in the dispatcher's transaction.
-- Appending '' hides `stop_reason` from the planner, so that it finds the rows by their run and not by another index.
CREATE FUNCTION queuety.promote_jobs(at timestamptz)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_completed bigint[];
    v_free bigint[];
    v_dependent bigint[];
    v_job record;
    v_blocker bigint;
    v_status text;
    v_places bigint[];
    v_first bigint;
BEGIN
    WITH rechecked AS (
        DELETE FROM queuety.jobs_to_recheck
        WHERE job_id = ANY (ARRAY(SELECT job_id FROM queuety.jobs_to_recheck ORDER BY job_id FOR UPDATE SKIP LOCKED))
        RETURNING job_id
    )
    SELECT array_agg(job_id) INTO v_completed FROM rechecked;
    IF v_completed IS NOT NULL THEN
        UPDATE queuety.jobs SET status = 'scheduled' WHERE after_id = ANY (v_completed) AND status = 'blocked';
    END IF;

    SELECT array_agg(id) FILTER (WHERE is_free), array_agg(id) FILTER (WHERE NOT is_free) INTO v_free, v_dependent
    FROM (
        SELECT id, after_id IS NULL AND role IS DISTINCT FROM 'undo' AS is_free FROM queuety.jobs
        WHERE status = 'scheduled' AND run_at <= at ORDER BY run_at, id LIMIT 2000 FOR UPDATE SKIP LOCKED
    ) AS due;

    FOREACH v_blocker IN ARRAY coalesce(v_dependent, '{}') LOOP
        SELECT id, after_id, run_id, role INTO v_job FROM queuety.jobs WHERE id = v_blocker;
        -- A compensation waits until the handlers that its run cancelled have really stopped.
        v_blocker := CASE WHEN v_job.role IS DISTINCT FROM 'undo' THEN v_job.after_id ELSE (
            SELECT id FROM queuety.jobs WHERE run_id = v_job.run_id AND stop_reason || '' IS NOT NULL LIMIT 1) END;
        -- The lock makes the blocker's end wait for this commit, and so see its dependent.
        PERFORM FROM queuety.jobs WHERE id = v_blocker FOR KEY SHARE SKIP LOCKED;
        IF FOUND THEN
            UPDATE queuety.jobs SET status = 'blocked', after_id = v_blocker WHERE id = v_job.id;
            CONTINUE;
        END IF;
        SELECT coalesce(
            (SELECT status FROM queuety.finished_jobs WHERE id = v_blocker),
            (SELECT 'locked' FROM queuety.jobs WHERE id = v_blocker), 'deleted') INTO v_status;
        CONTINUE WHEN v_status = 'locked';
        IF v_status = 'completed' OR v_job.run_id IS NOT NULL THEN
            v_free := v_free || v_job.id;
        ELSE
            PERFORM queuety.cancel_jobs(ARRAY[v_job.id], format('it waited for job %s, which was %s', v_blocker, v_status));
        END IF;
    END LOOP;

    IF v_free IS NOT NULL THEN
        PERFORM queuety.make_ids_safe();
        -- Places go by due time, not by the order in which the update meets the rows.
        SELECT array_agg(id ORDER BY id), array_agg(place ORDER BY id), min(place) INTO v_free, v_places, v_first
        FROM (SELECT id, nextval('queuety.job_ids') AS place FROM unnest(v_free) AS id) AS placed;
        UPDATE queuety.jobs SET status = 'pending', place = v_places[width_bucket(id, v_free)] WHERE id = ANY (v_free);
        PERFORM queuety.notify_workers('j', v_first::text);
    END IF;
END $$;

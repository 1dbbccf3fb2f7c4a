-- Puts a processing job back in line, after `delay` seconds if given. A cancelled one finishes instead.
CREATE FUNCTION queuety.requeue_job(
    job_id bigint, job_claim bigint, is_spent boolean, delay double precision DEFAULT NULL,
    new_error text DEFAULT NULL, new_traceback text DEFAULT NULL
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    -- With no delay it was only interrupted, and keeps its place.
    UPDATE queuety.jobs SET
        status = CASE WHEN delay IS NULL THEN 'pending' ELSE 'scheduled' END,
        run_at = coalesce(queuety.now() + delay * interval '1 second', run_at),
        attempts = attempts - (NOT is_spent)::integer, worker_id = NULL, claim = NULL,
        error = coalesce(new_error, error),
        traceback = CASE WHEN new_error IS NULL THEN traceback ELSE new_traceback END
    WHERE id = job_id AND claim = job_claim AND stop_reason IS NULL;
    IF NOT FOUND THEN
        PERFORM queuety.finish_jobs(ARRAY[job_id], ARRAY[job_claim], '{cancelled}', NULL, NULL, NULL);
    ELSIF delay IS NULL THEN
        PERFORM queuety.notify_workers('j', '0');
    ELSE
        PERFORM queuety.notify_due(floor(delay * 20) / 20);
    END IF;
END $$;

-- Stores outcomes, sorted by job: [id, claim, move, status, result, error, traceback, delay, pause, hook].
-- One that belongs to a move is left out if `run_ids` has 0 for that.
CREATE FUNCTION queuety.settle_jobs(outcomes jsonb, run_ids bigint[] DEFAULT NULL)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_ids bigint[];
    v_claims bigint[];
    v_statuses text[];
    v_results text[];
    v_errors text[];
    v_tracebacks text[];
    v_special jsonb[];
    v_outcome jsonb;
    v_job record;
    v_count integer;
BEGIN
    SELECT array_agg(id) FILTER (WHERE ends), array_agg((o ->> 1)::bigint) FILTER (WHERE ends),
        array_agg(status) FILTER (WHERE ends), array_agg(o ->> 4) FILTER (WHERE ends),
        array_agg(o ->> 5) FILTER (WHERE ends), array_agg(o ->> 6) FILTER (WHERE ends),
        array_agg(o) FILTER (WHERE NOT ends OR o ->> 9 IS NOT NULL)
    INTO v_ids, v_claims, v_statuses, v_results, v_errors, v_tracebacks, v_special
    FROM jsonb_array_elements(outcomes) AS o,
        LATERAL (SELECT (o ->> 0)::bigint AS id, o ->> 3 AS status, o ->> 3 NOT IN ('retry', 'release') AS ends) AS f
    WHERE run_ids[(o ->> 2)::integer] IS DISTINCT FROM 0;

    FOREACH v_outcome IN ARRAY coalesce(v_special, '{}') LOOP
        SELECT id, claim, queue, concurrency_group, stop_reason, trace INTO v_job FROM queuety.jobs
        WHERE id = (v_outcome ->> 0)::bigint FOR UPDATE;
        CONTINUE WHEN v_job.claim IS DISTINCT FROM (v_outcome ->> 1)::bigint;
        IF v_outcome ->> 3 IN ('retry', 'release') THEN
            PERFORM queuety.requeue_job(v_job.id, v_job.claim, v_outcome ->> 3 = 'retry',
                (v_outcome ->> 7)::double precision, v_outcome ->> 5, v_outcome ->> 6);
        ELSIF v_job.stop_reason IS NULL THEN
            PERFORM queuety.notify_workers('j', (queuety.add_jobs(
                jsonb_build_array((v_outcome -> 9) || jsonb_build_object('queue', v_job.queue, 'trace', v_job.trace)),
                jsonb_build_array(jsonb_build_array(1, format('{"job_id":%s}', v_job.id)))))[1]::text);
        END IF;
        IF v_outcome ->> 8 IS NOT NULL THEN
            INSERT INTO queuety.limits AS l (scope, is_pattern, paused_until)
            VALUES (CASE v_outcome ->> 8 WHEN 'group' THEN 'group:' || v_job.concurrency_group ELSE 'queue:' || v_job.queue END,
                false, queuety.now() + (v_outcome ->> 7)::double precision * interval '1 second')
            ON CONFLICT (is_pattern, scope) DO UPDATE SET paused_until = greatest(l.paused_until, excluded.paused_until);
        END IF;
    END LOOP;

    IF v_ids IS NOT NULL THEN
        v_count := queuety.finish_jobs(v_ids, v_claims, v_statuses, v_results, v_errors, v_tracebacks);
    END IF;
END $$;

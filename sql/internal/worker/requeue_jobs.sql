-- Puts processing jobs back in line. `ids` is sorted, and `outcomes` runs beside it, as in finish_jobs.
-- A job with no delay was only interrupted, and keeps its place. One that was cancelled meanwhile finishes instead.
CREATE FUNCTION queuety.requeue_jobs(ids bigint[], outcomes queuety.outcome[])
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_now timestamptz := queuety.now();
    v_requeued record;
BEGIN
    WITH requeued AS (
        UPDATE queuety.jobs AS j SET worker_id = NULL, claim = NULL, (status, run_at, attempts, batch_key, error, traceback) = (
            SELECT CASE WHEN o.delay IS NULL THEN 'pending' ELSE 'scheduled' END,
                coalesce(v_now + o.delay * interval '1 second', j.run_at), j.attempts - (o.status <> 'retry')::integer,
                CASE WHEN o.status <> 'retry' THEN j.batch_key END,     -- An item is retried singly.
                coalesce(o.error, j.error), CASE WHEN o.error IS NULL THEN j.traceback ELSE o.traceback END
            FROM unnest(ARRAY[outcomes[width_bucket(j.id, ids)]]) AS o)
        WHERE id = ANY (ids) AND claim = (outcomes[width_bucket(id, ids)]).claim AND stop_reason IS NULL
        RETURNING status, run_at
    )
    SELECT count(*), bool_or(status = 'pending') AS has_pending, min(run_at) FILTER (WHERE status = 'scheduled') AS soonest
    INTO v_requeued FROM requeued;

    IF v_requeued.count < cardinality(ids) THEN
        -- Those that went back in line have no claim now, so this misses them.
        PERFORM queuety.finish_jobs(
            ids, ARRAY(SELECT claim FROM unnest(outcomes)), array_fill('cancelled'::text, ARRAY[cardinality(ids)]), NULL, NULL, NULL);
    END IF;
    IF v_requeued.has_pending THEN
        PERFORM queuety.notify_workers('j', '0');
    END IF;
    IF v_requeued.soonest IS NOT NULL THEN
        PERFORM queuety.notify_due(extract(epoch FROM v_requeued.soonest - v_now));
    END IF;
END $$;

-- Puts back in line a job whose worker has sent no outcome.
CREATE FUNCTION queuety.take_back_job(job_id bigint, job_claim bigint, spends_attempt boolean, why text)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_outcome queuety.outcome;
BEGIN
    v_outcome.id := job_id;
    v_outcome.claim := job_claim;
    v_outcome.status := CASE WHEN spends_attempt THEN 'retry' ELSE 'release' END;
    v_outcome.error := why;
    PERFORM queuety.requeue_jobs(ARRAY[job_id], ARRAY[v_outcome]);
END $$;

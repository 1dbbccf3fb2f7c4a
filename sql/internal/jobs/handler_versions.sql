-- Stores the versions of handlers that an app has, or notes that they are still in use.
CREATE FUNCTION queuety.publish_handler_versions(versions jsonb)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    -- The rows are written in one order, so that two apps can't deadlock.
    INSERT INTO queuety.handler_versions AS stored (name, digest, interface, published_at, seen_at)
    SELECT name, digest, interface, queuety.now(), queuety.now()
    FROM jsonb_populate_recordset(NULL::queuety.handler_versions, versions)
    ORDER BY name, digest
    ON CONFLICT (name, digest) DO UPDATE SET seen_at = excluded.seen_at
    WHERE stored.seen_at NOT BETWEEN excluded.seen_at - interval '10 minutes' AND excluded.seen_at;
END $$;

-- Whether a live worker has this version of a job's handler, and could take the job.
CREATE FUNCTION queuety.has_worker_with_version(job_id bigint, version_digest text)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM queuety.jobs AS j, queuety.workers AS w JOIN queuety.worker_declarations AS d ON d.worker_id = w.id
        WHERE j.id = job_id AND d.handler_versions ->> j.handler = version_digest
            AND w.status = 'working' AND w.lease_until > queuety.now()
            AND (w.queues IS NULL OR j.queue = ANY (w.queues)) AND NOT coalesce(w.id = ANY (j.declined_by), false));
END $$;

-- Forgets each version that no app has had for a week, while some app has had another.
CREATE FUNCTION queuety.forget_unused_versions()
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_names text[];
BEGIN
    WITH forgotten AS (
        DELETE FROM queuety.handler_versions AS old WHERE seen_at < (
            SELECT max(seen_at) FROM queuety.handler_versions WHERE name = old.name) - interval '7 days'
        RETURNING name
    )
    SELECT array_agg(name) INTO v_names FROM forgotten;
    IF v_names IS NOT NULL THEN
        PERFORM queuety.offer_declined_jobs(v_names);
    END IF;
END $$;

-- Forgets the versions that no live worker has, of one handler or of all, and returns them. A handler that no live
-- worker has keeps all its versions, since nothing says which of them is deployed.
CREATE FUNCTION queuety.forget_versions_without_workers(only_name text)
RETURNS SETOF queuety.handler_versions LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY
    WITH live AS (
        SELECT DISTINCT version.key AS name, version.value AS digest
        FROM queuety.workers AS w JOIN queuety.worker_declarations AS d ON d.worker_id = w.id,
            jsonb_each_text(d.handler_versions) AS version
        WHERE w.status <> 'stopped' AND w.lease_until > queuety.now() AND version.key = coalesce(only_name, version.key)
    )
    DELETE FROM queuety.handler_versions AS old
    WHERE old.name IN (SELECT name FROM live) AND (old.name, old.digest) NOT IN (SELECT name, digest FROM live)
    RETURNING old.*;
    -- This is done even if nothing was forgotten now. A worker may have declined a job just as its version went.
    PERFORM queuety.offer_declined_jobs(ARRAY(SELECT name FROM queuety.handler_versions WHERE name = coalesce(only_name, name)));
END $$;

-- Lets all workers try the jobs of these handlers again. They bury those that now fit no version.
CREATE FUNCTION queuety.offer_declined_jobs(names text[])
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE queuety.jobs SET declined_by = NULL WHERE status = 'pending' AND declined_by IS NOT NULL AND handler = ANY (names);
    PERFORM queuety.notify_workers('j', '0');
END $$;

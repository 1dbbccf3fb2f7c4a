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

-- Forgets each version that no app has had for a week, while some app has had another. The jobs that waited for it
-- are offered to all workers again, which bury those that now fit no version.
CREATE FUNCTION queuety.retire_handler_versions()
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_names text[];
BEGIN
    WITH retired AS (
        DELETE FROM queuety.handler_versions AS old WHERE seen_at < (
            SELECT max(seen_at) FROM queuety.handler_versions WHERE name = old.name) - interval '7 days'
        RETURNING name
    )
    SELECT array_agg(name) INTO v_names FROM retired;
    IF v_names IS NOT NULL THEN
        UPDATE queuety.jobs SET declined_by = NULL
        WHERE status = 'pending' AND declined_by IS NOT NULL AND handler = ANY (v_names);
        PERFORM queuety.notify_workers('j', '0');
    END IF;
END $$;

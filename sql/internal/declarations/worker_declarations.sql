-- Whether a worker has gone, or has come back, since it was last decided which declarations hold. A lease that
-- has run out is no reason by itself: after an outage all have, and the workers are still there.
CREATE FUNCTION queuety.declaring_workers_have_changed(at timestamptz)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM queuety.worker_declarations AS d
        LEFT JOIN queuety.workers AS w ON w.id = d.worker_id AND w.status <> 'stopped'
        WHERE w.id IS NULL OR NOT d.is_counted AND w.lease_until > at);
END $$;

-- Counts the live workers afresh, and returns each different set of declarations among them. An app that opens
-- can't wait for dead workers to be removed, since there may be no worker left to do that. So it goes by leases.
CREATE FUNCTION queuety.count_declaring_workers(is_opening boolean)
RETURNS SETOF text LANGUAGE plpgsql AS $$
BEGIN
    -- Only workers delete rows, since the role of a web process may have no right to.
    IF NOT is_opening THEN
        DELETE FROM queuety.worker_declarations
        WHERE NOT EXISTS (SELECT FROM queuety.workers WHERE id = worker_id AND status <> 'stopped');
    END IF;
    UPDATE queuety.worker_declarations SET is_counted = NOT is_counted
    WHERE (is_opening OR NOT is_counted) AND is_counted <> EXISTS (
        SELECT FROM queuety.workers WHERE id = worker_id AND status <> 'stopped' AND lease_until > queuety.now());
    RETURN QUERY SELECT DISTINCT ON (digest) declared FROM queuety.worker_declarations WHERE is_counted ORDER BY digest;
END $$;

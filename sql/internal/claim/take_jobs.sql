-- Locks those of the admitted rows that are still pending, and that no other worker is claiming.
-- A ctid from an earlier statement can't name another row by now: the calling statement's snapshot is still open,
-- and keeps vacuum from freeing any row that this claim has seen.
-- Appending '' hides the status from the planner, which would otherwise read the index of pending jobs.
CREATE FUNCTION queuety.lock_admitted_jobs(tids tid[])
RETURNS tid[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(SELECT ctid FROM queuety.jobs WHERE ctid = ANY (tids) AND status || '' = 'pending' FOR UPDATE SKIP LOCKED);
END $$;

-- Locks the oldest jobs of a lane that no shared limit applies to, provided that none of the worker's own does either.
-- Then there is nothing to decide. If one does, or if a job is large enough to count for its memory, this gives NULL.
CREATE FUNCTION queuety.lock_unlimited_jobs(from_lane queuety.lane, room queuety.worker_room, handler_number integer)
RETURNS tid[] LANGUAGE plpgsql AS $$
DECLARE
    v_tids tid[];
BEGIN
    IF from_lane.declined_by IS NOT NULL OR queuety.worker_limits_apply(room, handler_number, from_lane.is_suspect) THEN
        RETURN NULL;
    END IF;
    SELECT CASE WHEN max(bytes) > queuety.largest_sent_value() THEN NULL ELSE coalesce(array_agg(tid), '{}') END INTO v_tids
    FROM (
        SELECT tid, bytes FROM queuety.pending_jobs WHERE lane = from_lane.key AND place >= from_lane.head
        ORDER BY place LIMIT room.slots FOR UPDATE SKIP LOCKED
    ) AS oldest;
    RETURN v_tids;
END $$;

-- Claims rows that the caller has locked, and returns their new ctids, by their places in line.
CREATE FUNCTION queuety.take_jobs(tids tid[], worker bigint, new_claim bigint, at timestamptz, batch bigint DEFAULT NULL)
RETURNS tid[] LANGUAGE plpgsql AS $$
BEGIN
    WITH taken AS (
        UPDATE queuety.jobs SET
            status = 'processing', worker_id = worker, claim = new_claim, started_at = at, attempts = attempts + 1,
            batch_id = batch
        WHERE ctid = ANY (tids)
        RETURNING ctid AS tid, coalesce(place, id) AS place
    )
    SELECT coalesce(array_agg(tid ORDER BY place), '{}') INTO tids FROM taken;
    RETURN tids;
END $$;

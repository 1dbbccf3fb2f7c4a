-- Cancels those of the plain jobs that are unfinished. It waits for no row, since a worker that holds one may in turn
-- be waiting for another of them. It returns those as `locked`, for the caller to cancel one at a time.
CREATE FUNCTION queuety.cancel_unlocked_jobs(ids bigint[], reason text, OUT cancelled integer, OUT locked bigint[])
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    cancelled := queuety.cancel_jobs(ARRAY(SELECT id FROM queuety.jobs WHERE id = ANY (ids) FOR UPDATE SKIP LOCKED), reason);
    locked := ARRAY(SELECT id FROM queuety.jobs WHERE id = ANY (ids) AND stop_reason IS NULL);
END $$;

-- Deletes those of the finished jobs that no other job still waits for, and returns how many.
CREATE FUNCTION queuety.delete_unawaited_jobs(ids bigint[])
RETURNS integer LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN queuety.delete_jobs(ARRAY(SELECT unnest(ids) EXCEPT SELECT after_id FROM queuety.jobs WHERE after_id = ANY (ids)));
END $$;

-- Whether a run has children, or unfinished plain jobs that it dispatched.
CREATE FUNCTION queuety.has_descendants(run bigint)
RETURNS boolean LANGUAGE plpgsql STABLE SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN EXISTS (SELECT FROM queuety.runs WHERE parent_id = run) OR EXISTS (SELECT FROM queuety.jobs WHERE parent_run_id = run);
END $$;

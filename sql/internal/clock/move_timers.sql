-- Whether a row was last written by the clock as it is after this step. `stamp` is the time that the row records.
--
-- Dispatches and signals go on between a step and its discovery. After a step back their stamps look like those of
-- older rows, so the id of the transaction that wrote the row has to tell them apart. A concurrent transaction has
-- a slightly negative age; one so old that its id has wrapped around has a very negative one.
CREATE FUNCTION queuety.is_after_step(step queuety.clock_steps, written_by xid, stamp timestamptz)
RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT age(written_by) BETWEEN -1000000 AND age(step.found_xid)
        OR age(written_by) BETWEEN 0 AND age(step.checked_xid) AND stamp BETWEEN step.checked_at AND step.found_at
$$;

-- Moves the next batch of delays, backoffs, timers and deadlines along with a step of the clock.
-- Returns whether any are left, in which case none may fire yet.
CREATE FUNCTION queuety.move_timers() RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    v_step queuety.clock_steps;
    v_job_ids bigint[];
    v_run_ids bigint[];
    c_batch CONSTANT integer := 1000;
BEGIN
    IF NOT EXISTS (SELECT FROM queuety.clock_steps) THEN
        RETURN false;
    END IF;
    SELECT * INTO v_step FROM queuety.clock_steps WHERE id = (SELECT min(id) FROM queuety.clock_steps)
    FOR UPDATE SKIP LOCKED;
    IF NOT FOUND THEN
        RETURN true;
    END IF;

    -- A row that another transaction holds is being rewritten, and waiting for it could stop every worker.
    v_job_ids := ARRAY(SELECT id FROM queuety.jobs WHERE id > v_step.last_job_id ORDER BY id LIMIT c_batch);
    UPDATE queuety.jobs SET run_at = run_at + v_step.step WHERE id = ANY (ARRAY(
        SELECT id FROM queuety.jobs
        WHERE id = ANY (v_job_ids) AND status NOT IN ('pending', 'processing')
            AND run_at IS DISTINCT FROM requested_run_at AND NOT queuety.is_after_step(v_step, xmin, created_at)
        FOR NO KEY UPDATE SKIP LOCKED));

    v_run_ids := ARRAY(SELECT id FROM queuety.runs WHERE id > v_step.last_run_id ORDER BY id LIMIT c_batch);
    UPDATE queuety.runs AS r SET
        wake_at = CASE WHEN found_run.has_moved THEN wake_at ELSE wake_at + v_step.step END,
        -- A run that has moved since the step keeps the deadline that it was dispatched with.
        deadline_at = CASE WHEN found_run.has_moved AND created_at BETWEEN v_step.checked_at AND queuety.now()
            THEN deadline_at ELSE deadline_at + v_step.step END
    FROM (
        SELECT id, queuety.is_after_step(v_step, xmin, updated_at) AS has_moved FROM queuety.runs
        WHERE id = ANY (v_run_ids) AND num_nonnulls(wake_at, deadline_at) > 0 FOR NO KEY UPDATE SKIP LOCKED
    ) AS found_run
    WHERE r.id = found_run.id;

    IF cardinality(v_job_ids) < c_batch AND cardinality(v_run_ids) < c_batch THEN
        DELETE FROM queuety.clock_steps WHERE id = v_step.id;
    ELSE
        UPDATE queuety.clock_steps SET
            last_job_id = coalesce(v_job_ids[cardinality(v_job_ids)], last_job_id),
            last_run_id = coalesce(v_run_ids[cardinality(v_run_ids)], last_run_id)
        WHERE id = v_step.id;
    END IF;
    RETURN EXISTS (SELECT FROM queuety.clock_steps);
END $$;

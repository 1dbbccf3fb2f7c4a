-- Makes `waiter` wait for runs. A wait is 'new' until arm_waits has checked it, 'armed' until its run ends, and then
-- 'told'. It needs no check if the runs are sure to move after this commit, since every move that leaves a run
-- ended tells its waiters.
CREATE FUNCTION queuety.await_runs(waiter bigint, awaited bigint[], waiter_epoch integer, will_move boolean)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO queuety.waits (waiter_id, run_id, epoch, status)
    SELECT waiter, unnest(awaited), waiter_epoch, CASE WHEN will_move THEN 'armed' ELSE 'new' END;
END $$;

-- Tells the waiters of runs that have ended, once each, and returns them.
CREATE FUNCTION queuety.tell_waiters(ended bigint[])
RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    v_waiters bigint[];
BEGIN
    WITH told AS (
        UPDATE queuety.waits SET status = 'told' WHERE run_id = ANY (ended) AND status <> 'told'
        RETURNING waiter_id, run_id, epoch
    ), posted AS (
        INSERT INTO queuety.inbox (run_id, kind, epoch, other_id, other_status)
        SELECT waiter_id, 'ended', epoch, run_id, coalesce((SELECT status FROM queuety.runs WHERE id = told.run_id), 'missing')
        FROM told
        RETURNING run_id
    )
    SELECT array_agg(DISTINCT run_id) INTO v_waiters FROM posted;
    RETURN v_waiters;
END $$;

-- A new wait and the end of its run can commit without seeing each other. So each wait is checked once
-- more under a lock on that run: either the run has ended, or its end will see the wait.
-- Returns false if it could check none.
CREATE FUNCTION queuety.arm_waits()
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    v_live tid[];
    v_ended bigint[];
BEGIN
    -- has_ended is NULL for a run that is locked or doesn't exist, and only the second counts as ended.
    -- OFFSET 0 keeps that test an index lookup, where the planner might hash all of `runs`.
    SELECT array_agg(w.tid) FILTER (WHERE NOT r.has_ended), array_agg(w.run_id) FILTER (
        WHERE r.has_ended OR r.has_ended IS NULL AND NOT EXISTS (SELECT FROM queuety.runs WHERE id = w.run_id OFFSET 0))
    INTO v_live, v_ended
    FROM (SELECT ctid AS tid, run_id FROM queuety.waits WHERE status = 'new' LIMIT 2000 FOR UPDATE SKIP LOCKED) AS w
    LEFT JOIN LATERAL (
        SELECT finished_at IS NOT NULL AS has_ended FROM queuety.runs WHERE id = w.run_id FOR SHARE SKIP LOCKED
    ) AS r ON true;
    IF v_live IS NOT NULL THEN
        UPDATE queuety.waits SET status = 'armed' WHERE ctid = ANY (v_live);
    END IF;
    IF v_ended IS NOT NULL THEN
        PERFORM queuety.tell_waiters(v_ended);
    END IF;
    RETURN v_live IS NOT NULL OR v_ended IS NOT NULL;
END $$;

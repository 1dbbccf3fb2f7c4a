-- A worker's one call: settle what it has finished, do the maintenance, and claim more jobs. Each request may be
-- NULL, and its reply then is too. The parts run in this order because the first two wait for rows, and nothing
-- may wait for a row while it holds the locks that the claim takes.
--
-- Nothing is done while the time is not what the worker expects, since the clock may have stepped. It is checked
-- again between the parts. Those that were left out have NULL replies, and `is_time_expected` is false.
--
-- The caller passes `taken` to read_taken_jobs, in the same statement, and so gets a row for each claimed job.
--
-- A queue's statistics are always stale, and a plan made for an empty table would later read a whole backlog.
-- So the settings below leave the planner only index scans and nested loops, in every function called from here.
CREATE FUNCTION queuety.exchange(
    worker bigint, connection_number integer, expected queuety.expected_time,
    to_settle queuety.settle_request, to_maintain queuety.maintenance_request, to_claim queuety.claim_request,
    OUT is_registered boolean, OUT is_time_expected boolean, OUT clock_seconds double precision,
    OUT settled queuety.settle_reply, OUT maintained queuety.maintenance_reply, OUT claimed queuety.claim_reply,
    OUT taken queuety.taken_jobs
) LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off SET enable_mergejoin = off
SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    v_holds_lease boolean;
    v_stepped interval;
BEGIN
    -- The row's lock keeps this worker's jobs from being taken back meanwhile. The shared lock lets a change
    -- of limits wait for the claims that are under way.
    SELECT lease_until > queuety.now() INTO v_holds_lease
    FROM queuety.workers, pg_advisory_xact_lock_shared(hashtext('queuety.limits'), 0)
    WHERE id = worker AND connection = connection_number FOR KEY SHARE OF workers;
    is_registered := FOUND;
    IF NOT is_registered THEN
        RETURN;
    END IF;

    SELECT stepped INTO v_stepped FROM queuety.clock WHERE is_the_row;
    clock_seconds := queuety.steady_seconds(clock_timestamp(), v_stepped);
    is_time_expected := queuety.is_time_expected(expected, v_stepped);

    -- For a row, IS NOT NULL would mean that none of its fields is NULL.
    IF to_settle IS DISTINCT FROM NULL AND is_time_expected THEN
        settled := queuety.settle(worker, to_settle);
        is_time_expected := queuety.is_time_expected(expected, v_stepped);
    END IF;
    -- A worker times its jobs by the `database_time` of these two replies, so the clock's steps are taken out.
    IF to_maintain IS DISTINCT FROM NULL AND is_time_expected THEN
        PERFORM queuety.note_clock_check();
        maintained := queuety.maintain(worker, to_maintain);
        maintained.database_time := maintained.database_time - date_part('epoch', v_stepped);
        is_time_expected := queuety.is_time_expected(expected, v_stepped);
    END IF;
    IF to_claim IS DISTINCT FROM NULL AND v_holds_lease AND is_time_expected THEN
        claimed := queuety.claim(worker, to_claim);
        claimed.database_time := claimed.database_time - date_part('epoch', v_stepped);
        taken := claimed.taken;
        claimed.taken := NULL;  -- The worker has no use for ctids.
        IF taken.tids IS NOT NULL AND NOT queuety.is_time_expected(expected, v_stepped) THEN
            RAISE 'The clock may have stepped during a claim, which may therefore have passed a rate.' USING ERRCODE = 'QT011';
        END IF;
    END IF;

    -- A worker usually claims the next steps of its own runs at once. The others are woken only for any that
    -- it left. Appending '' hides the status from the planner, which would use the index of pending jobs.
    IF settled.added_jobs IS NOT NULL THEN
        IF cardinality(settled.added_jobs) > coalesce(cardinality(taken.tids), 0) OR EXISTS (
            SELECT FROM queuety.jobs WHERE id = ANY (settled.added_jobs) AND status || '' = 'pending'
        ) THEN
            PERFORM queuety.notify_workers('j', settled.added_jobs[1]::text, worker);
        END IF;
        settled.added_jobs := NULL;  -- The worker has no use for them.
    END IF;
END $$;

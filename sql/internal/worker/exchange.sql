-- A worker's one call: settle what it has finished, do the maintenance, and claim more jobs. Each request may be
-- NULL, and its reply then is too. The parts run in this order because the first two wait for rows, and nothing
-- may wait for a row while it holds the locks that the claim takes.
--
-- A queue's statistics are always stale, and a plan made for an empty table would later read a whole backlog.
-- So the settings below leave the planner only index scans and nested loops, in every function called from here.
CREATE FUNCTION queuety.exchange(
    worker bigint, connection_number integer,
    to_settle queuety.settle_request, to_maintain queuety.maintenance_request, to_claim queuety.claim_request,
    OUT is_registered boolean,
    OUT settled queuety.settle_reply, OUT maintained queuety.maintenance_reply, OUT claimed queuety.claim_reply
) LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off SET enable_mergejoin = off
SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    v_holds_lease boolean;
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

    -- For a row, IS NOT NULL would mean that none of its fields is NULL.
    IF to_settle IS DISTINCT FROM NULL THEN
        settled := queuety.settle(worker, to_settle);
    END IF;
    IF to_maintain IS DISTINCT FROM NULL THEN
        maintained := queuety.maintain(worker, to_maintain);
    END IF;
    IF to_claim IS DISTINCT FROM NULL AND v_holds_lease THEN
        claimed := queuety.claim(worker, to_claim);
    END IF;

    -- A worker usually claims the next steps of its own runs at once. The others are woken only for any that
    -- it left. Appending '' hides the status from the planner, which would use the index of pending jobs.
    IF settled.added_jobs IS NOT NULL THEN
        IF cardinality(settled.added_jobs) > coalesce(cardinality(claimed.jobs), 0) OR EXISTS (
            SELECT FROM queuety.jobs WHERE id = ANY (settled.added_jobs) AND status || '' = 'pending'
        ) THEN
            PERFORM queuety.notify_workers('j', settled.added_jobs[1]::text, worker);
        END IF;
        settled.added_jobs := NULL;  -- The worker has no use for them.
    END IF;
END $$;

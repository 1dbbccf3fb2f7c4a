-- All the jobs that a worker is running or has yet to settle, each with the claim that it holds it by.
CREATE TYPE queuety.held_jobs AS (ids bigint[], claims bigint[]);

-- Takes back the jobs of the workers whose lease has ended.
--
-- An outage keeps live workers from renewing too. So a worker counts as dead only once the database has been up for
-- a whole lease. A caller that has lost its own connection also waits for a lease after it has reconnected.
--
-- The table `recovery` is unlogged, so a crash empties it. The first caller to find it empty notes the time.
CREATE FUNCTION queuety.reap_dead_workers(caller bigint, at timestamptz, seconds_since_reconnection double precision)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_recovered_at timestamptz := (SELECT max(ended_at) FROM queuety.recovery);
    -- After a step back of the clock, the server can seem to have started in the future.
    v_started_at timestamptz := CASE WHEN pg_postmaster_start_time() <= at THEN pg_postmaster_start_time() END;
    v_uptime interval := least(
        at - greatest(v_started_at, coalesce(v_recovered_at, at)),
        seconds_since_reconnection * interval '1 second');
BEGIN
    IF v_recovered_at IS NULL THEN
        INSERT INTO queuety.recovery VALUES (at) ON CONFLICT DO NOTHING;
    END IF;
    PERFORM queuety.reap_worker(id) FROM (
        SELECT id FROM queuety.workers
        WHERE lease_until < at AND id <> caller AND (lease < v_uptime OR status = 'stopped')
        FOR UPDATE SKIP LOCKED
    ) AS dead;
END $$;

-- Takes back the jobs of a worker that has died or stopped, and removes its row.
--
-- A death spends an attempt of each job, but a dead process doesn't say which of them killed it, if any did. So
-- a job's last attempt is given back unless that job is the likely cause: it was the only one on the worker, or
-- this is its fifth loss. A job that is lost twice, or on its last attempt, becomes a suspect, and suspects never
-- share a worker. That parts the guilty job from those that were lost with it.
--
-- A job with max_attempts = 1 may have begun, and so never gets its attempt back.
-- A job that is out of attempts is buried by the next worker to claim it, which also runs its hook or moves its run.
CREATE FUNCTION queuety.reap_worker(worker bigint)
RETURNS void LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    v_has_died boolean;
    v_holds_permits boolean;
    v_ids bigint[];
    v_job queuety.jobs;
    v_spends_attempt boolean;
BEGIN
    SELECT status <> 'stopped', holds_permits INTO v_has_died, v_holds_permits FROM queuety.workers WHERE id = worker FOR UPDATE;
    IF v_holds_permits THEN
        PERFORM queuety.drop_permits(worker);
    END IF;
    IF v_has_died THEN
        PERFORM queuety.end_transactions_of(worker);
    END IF;
    v_ids := ARRAY(SELECT id FROM queuety.active_jobs WHERE worker_id = worker);
    FOR v_job IN SELECT * FROM queuety.jobs WHERE id = ANY (v_ids) ORDER BY id LOOP
        v_spends_attempt := v_job.max_attempts = 1 OR v_has_died AND (
            v_job.attempts < v_job.max_attempts OR cardinality(v_ids) = 1 OR coalesce(v_job.losses, 0) + 1 >= 5);
        IF v_has_died THEN
            UPDATE queuety.jobs SET losses = coalesce(losses, 0) + 1,
                is_suspect = max_attempts > 1 AND (losses IS NOT NULL OR attempts >= max_attempts)
            WHERE id = v_job.id;
        END IF;
        PERFORM queuety.take_back_job(v_job.id, v_job.claim, v_spends_attempt,
            CASE WHEN v_has_died THEN 'its worker died, or lost its lease' END);
    END LOOP;
    DELETE FROM queuety.workers WHERE id = worker;
    UPDATE queuety.reservations SET expires_at = '-infinity' WHERE worker_id = worker AND NOT v_has_died;
    PERFORM queuety.notify_workers('j', '0'), queuety.notify_due(0);
END $$;

-- For a worker that lost its connection, and perhaps a reply with it. From now on its exchanges must give the new
-- `connection_number`, which shuts out any that is still on its way. Returns false if the worker's row is gone.
--
-- The worker counts up the number with each try. So a try that arrives after a later one, with an outdated list of
-- held jobs, changes nothing.
CREATE FUNCTION queuety.resume_worker(worker bigint, connection_number integer, held queuety.held_jobs)
RETURNS boolean LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    -- An UPDATE alone would not wait for an exchange, whose lock on this row is weaker.
    PERFORM FROM queuety.workers WHERE id = worker FOR UPDATE;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    UPDATE queuety.workers SET connection = connection_number, backend_pid = pg_backend_pid()
    WHERE id = worker AND connection < connection_number;
    IF FOUND THEN
        PERFORM queuety.release_unheld_jobs(worker, held, false);
    END IF;
    RETURN true;
END $$;

-- Puts back in line the jobs that are down as a worker's, but that it doesn't hold. After a lost reply it never
-- heard of them. At any other time it has mislaid them, and they may have run, which spends an attempt.
CREATE FUNCTION queuety.release_unheld_jobs(worker bigint, held queuety.held_jobs, may_have_run boolean)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM queuety.take_back_job(id, claim, may_have_run, CASE WHEN may_have_run THEN 'its worker no longer held it' END)
    FROM (
        SELECT id, claim FROM queuety.active_jobs WHERE worker_id = worker
        EXCEPT SELECT * FROM unnest(held.ids, held.claims)
    ) AS unheld;
END $$;

-- Puts back in line the processing jobs that no worker's row accounts for, as when somebody has deleted one.
CREATE FUNCTION queuety.release_ownerless_jobs()
RETURNS void LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    PERFORM queuety.take_back_job(id, claim, true, 'its worker no longer held it') FROM (
        SELECT id, claim FROM queuety.jobs AS j WHERE status = 'processing'
            AND NOT EXISTS (SELECT FROM queuety.workers AS w WHERE w.id = j.worker_id AND w.oldest_claim <= j.claim)
        FOR UPDATE SKIP LOCKED
    ) AS ownerless;
END $$;

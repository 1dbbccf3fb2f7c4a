-- What a job of a run has beyond a plain job. Of branches, only the first has anything from `revision` on.
CREATE TYPE queuety.claimed_step AS (
    run_id bigint, role text, step_name text, epoch integer, index integer, cost_units bigint,
    revision bigint, definition text, progress text, state text, trees bigint[]
);

-- Whose a job is. A step has its run's account and tags here. Later branches get them from the first, or by a load.
-- `must_count` means that it is a plain job whose cost has yet to be added to the trees of its parent run.
CREATE TYPE queuety.job_owner AS (account text, tags text, parent_run_id bigint, is_cleanup boolean, must_count boolean);

CREATE TYPE queuety.claimed_job AS (
    id bigint, handler text, payload text, attempt integer, max_attempts integer, timeout double precision,
    waited double precision, units_key text, large_value_memory bigint,
    backoff text, has_group boolean, is_suspect boolean, trace text,
    owner queuety.job_owner, step queuety.claimed_step
);

-- Names what a job holds: its amounts, its queue and its groups, divided by \x01. With it, a worker can tell whether it
-- has used again what it freed, and which scopes have more room.
CREATE FUNCTION queuety.units_key(cost_units bigint, uses_units bigint[], queue text, concurrency_group text, uses_groups text[])
RETURNS text LANGUAGE sql STABLE AS $$
    SELECT concat_ws(E'\x01', concat(cost_units, uses_units), queue, concurrency_group, array_to_string(uses_groups, E'\x01'))
$$;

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

-- Claims rows that the caller has locked.
-- A large payload or state is left for the job to fetch, and a fan-out's state is sent once for all its branches.
CREATE FUNCTION queuety.take_jobs(
    tids tid[], worker bigint, new_claim bigint, at timestamptz, is_limited boolean, batch bigint DEFAULT NULL
) RETURNS queuety.claimed_job[] LANGUAGE plpgsql AS $$
DECLARE
    v_jobs queuety.claimed_job[];
BEGIN
    WITH taken AS (
        UPDATE queuety.jobs SET
            status = 'processing', worker_id = worker, claim = new_claim, started_at = at, attempts = attempts + 1,
            batch_id = batch
        WHERE ctid = ANY (tids)
        RETURNING id, handler, payload, attempts, max_attempts, timeout, coalesce(run_at, created_at) AS due_at, queue,
            concurrency_group, cost_units, backoff, trace, is_suspect, run_id, role, step_name, epoch, index,
            account, tags, parent_run_id, is_cleanup, is_counted, uses_groups, uses_units, coalesce(place, id) AS place
    )
    SELECT ARRAY(
        SELECT ROW(
            j.id, j.handler, CASE WHEN octet_length(j.payload) <= queuety.largest_sent_value() THEN j.payload END, j.attempts,
            j.max_attempts, j.timeout, date_part('epoch', at - j.due_at),
            CASE WHEN is_limited OR j.concurrency_group IS NOT NULL OR j.uses_groups IS NOT NULL
                THEN queuety.units_key(j.cost_units, j.uses_units, j.queue, j.concurrency_group, j.uses_groups) END,
            queuety.memory_for(octet_length(j.payload) + coalesce(r.state_bytes, 0)),
            j.backoff, coalesce(j.concurrency_group, j.uses_groups[1]) IS NOT NULL, j.is_suspect, coalesce(j.trace, r.trace),
            CASE WHEN num_nonnulls(j.account, j.tags, j.parent_run_id, j.is_cleanup, r.account, r.tags) > 0 THEN ROW(
                coalesce(j.account, r.account), coalesce(j.tags, r.tags), j.parent_run_id, j.is_cleanup,
                j.parent_run_id IS NOT NULL AND j.is_cleanup IS NULL AND j.is_counted IS NULL
                    AND (SELECT trees IS NOT NULL FROM queuety.runs WHERE id = j.parent_run_id))::queuety.job_owner END,
            CASE WHEN j.run_id IS NOT NULL THEN ROW(
                j.run_id, j.role, j.step_name, j.epoch, j.index, j.cost_units,
                r.revision, r.definition, r.progress, r.state, r.trees)::queuety.claimed_step END
        )::queuety.claimed_job
        FROM (SELECT * FROM taken ORDER BY place) AS j
        -- OFFSET 0 keeps the subquery apart, so that it is one lookup by key, and none for a plain job.
        LEFT JOIN LATERAL (
            SELECT revision, definition, progress, trees, trace, account, tags,
                -- A job that a durable function calls has arguments of its own, and never reads the state.
                CASE WHEN j.role <> 'call' AND octet_length(coalesce(state, initial_state)) <= queuety.largest_sent_value()
                    THEN coalesce(state, initial_state) END AS state,
                CASE WHEN j.role <> 'call' AND j.index IS NULL THEN octet_length(coalesce(state, initial_state)) END AS state_bytes
            -- A first branch with an account of its own would hide its run's from the others.
            FROM queuety.runs WHERE id = j.run_id AND j.run_id IS NOT NULL AND (j.index IS NULL OR j.index = 0 AND j.account IS NULL)
            OFFSET 0
        ) AS r ON true
        ORDER BY j.place
    ) INTO v_jobs;
    RETURN v_jobs;
END $$;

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

-- The rows that a claim has taken, in the order in which they start. The items of its batches come last.
-- `is_limited` means that a shared limit applies to some of them.
CREATE TYPE queuety.taken_jobs AS (tids tid[], is_limited boolean);

-- What a worker needs to start the jobs that this transaction has claimed.
--
-- The claim itself passes on only ctids, because PL/pgSQL copies an array each time that it changes hands. With payloads
-- of 50 kB, those copies took a third of a drain's time, and 100 MB of memory.
--
-- A large payload or state is left for the job to fetch, and a fan-out's state is sent once for all its branches.
-- The function is volatile so that it sees the claim's changes, and it pins its plan as the exchange does.
CREATE FUNCTION queuety.read_taken_jobs(taken queuety.taken_jobs)
RETURNS SETOF queuety.claimed_job LANGUAGE plpgsql STRICT
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off SET enable_mergejoin = off
SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN QUERY SELECT
        j.id, j.handler COLLATE "default", CASE WHEN octet_length(j.payload) <= queuety.largest_sent_value() THEN j.payload END,
        j.attempts, j.max_attempts, j.timeout, date_part('epoch', j.started_at - coalesce(j.run_at, j.created_at)),
        CASE WHEN taken.is_limited OR j.concurrency_group IS NOT NULL OR j.uses_groups IS NOT NULL
            THEN queuety.units_key(j.cost_units, j.uses_units, j.queue, j.concurrency_group, j.uses_groups) END,
        queuety.memory_for(octet_length(j.payload) + coalesce(r.state_bytes, 0)),
        j.backoff, coalesce(j.concurrency_group, j.uses_groups[1]) IS NOT NULL, j.is_suspect, coalesce(j.trace, r.trace),
        CASE WHEN num_nonnulls(j.account, j.tags, j.parent_run_id, j.is_cleanup, r.account, r.tags) > 0 THEN ROW(
            coalesce(j.account, r.account), coalesce(j.tags, r.tags), j.parent_run_id, j.is_cleanup,
            j.parent_run_id IS NOT NULL AND j.is_cleanup IS NULL AND j.is_counted IS NULL
                AND queuety.is_in_limited_tree(j.parent_run_id))::queuety.job_owner END,
        CASE WHEN j.run_id IS NOT NULL THEN ROW(
            j.run_id, j.role, j.step_name, j.epoch, j.index, j.cost_units,
            r.revision, r.definition, r.progress, r.state, r.trees)::queuety.claimed_step END
    -- The pinned plan is a loop over the ctids, which keeps their order.
    FROM unnest(taken.tids) AS tid JOIN queuety.jobs AS j ON j.ctid = tid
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
    ) AS r ON true;
END $$;

-- As a subquery above, this would be set up for every claim, though few jobs need it.
CREATE FUNCTION queuety.is_in_limited_tree(run bigint)
RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT trees IS NOT NULL FROM queuety.runs WHERE id = run);
END $$;

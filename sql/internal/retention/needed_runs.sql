-- Which ended runs must stay. Each OFFSET 0 here keeps its subquery an index lookup for each row, where the
-- planner might otherwise choose a join that reads all of `runs`.

-- Removes those of the ended runs that nothing needs. If they have very many jobs, it removes only a batch of
-- those, and says `has_more`: it must then be called again.
CREATE FUNCTION queuety.delete_unneeded_runs(ids bigint[], OUT deleted integer, OUT has_more boolean)
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    v_run record;
    v_wanted bigint[];
    v_wanted_by_ended_parent bigint[];
    v_going bigint[] := '{}';
    v_jobs bigint[];
BEGIN
    PERFORM queuety.lock_run_deletion();
    ids := queuety.runs_not_in_use(ids);

    -- A workflow that can still move may come back for the results of its descendants. So may one above an
    -- ended parent, which can hand their ids up in its own result.
    SELECT array_agg(wanted) FILTER (WHERE is_open), array_agg(wanted) FILTER (WHERE NOT is_open)
    INTO v_wanted, v_wanted_by_ended_parent
    FROM (
        SELECT holder, array_agg(id) AS below FROM queuety.runs, unnest(ARRAY[parent_id, nullif(root_id, parent_id)]) AS holder
        WHERE id = ANY (ids) AND holder IS NOT NULL GROUP BY holder
    ) AS holders, LATERAL (
        SELECT queuety.can_still_move(id) AS is_open FROM queuety.runs
        WHERE id = holder AND (queuety.can_still_move(id) OR queuety.can_still_move(root_id)) OFFSET 0
    ) AS stored, queuety.wanted_runs(holder, below) AS wanted;

    -- Parents come first. Ids would not give that order: a run that starts children as it is dispatched draws theirs first.
    FOR v_run IN SELECT id, parent_id FROM queuety.runs WHERE id = ANY (ids) ORDER BY created_at, parent_id NULLS FIRST LOOP
        CONTINUE WHEN v_run.id = ANY (v_wanted) OR v_run.id = ANY (v_wanted_by_ended_parent) AND v_run.parent_id <> ALL (v_going);
        v_going := v_going || v_run.id;
    END LOOP;

    -- A failed run goes in one piece, since a retry() between two batches would miss some of its branches.
    v_jobs := ARRAY(
        SELECT id FROM queuety.finished_jobs WHERE run_id = ANY (ARRAY(
            SELECT id FROM queuety.runs WHERE id = ANY (v_going) AND status IN ('completed', 'cancelled')))
        LIMIT 5000);
    has_more := cardinality(v_jobs) = 5000;
    IF has_more THEN
        PERFORM queuety.delete_jobs(v_jobs);
        v_going := '{}';
    END IF;
    deleted := queuety.delete_runs(v_going);
END $$;

-- A failed run counts, since it may be retried.
CREATE FUNCTION queuety.can_still_move(run bigint)
RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM queuety.runs WHERE id = run AND status NOT IN ('completed', 'cancelled'));
END $$;

-- A run is in use while another waits for it, one of its handlers is still stopping, or it has unfinished descendants.
-- A plain job that it dispatched also keeps it while that is buried, since a retry needs the run's limits.
--
-- A root stays for a descendant at any depth. Any other run stays for one up to 8 levels below it. Further up,
-- the runs in between are deleted and the tree is relinked, so a run that dispatches itself for ever leaves
-- no trail.
CREATE FUNCTION queuety.runs_not_in_use(ids bigint[])
RETURNS bigint[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT id FROM queuety.runs AS run WHERE id = ANY (ids) AND NOT (
            EXISTS (SELECT FROM queuety.waits WHERE run_id = run.id OFFSET 0)
            OR EXISTS (SELECT FROM queuety.jobs WHERE run_id = run.id OFFSET 0)
            OR EXISTS (SELECT FROM queuety.jobs WHERE parent_run_id = run.id OFFSET 0)
            OR EXISTS (SELECT FROM queuety.finished_jobs WHERE parent_run_id = run.id AND status = 'buried' OFFSET 0)
            OR CASE WHEN run.root_id IS NULL THEN
                EXISTS (SELECT FROM queuety.runs WHERE root_id = run.id AND finished_at IS NULL OFFSET 0) OR EXISTS (
                    SELECT FROM queuety.runs AS r
                    WHERE root_id = run.id AND EXISTS (SELECT FROM queuety.jobs WHERE parent_run_id = r.id OFFSET 0) OFFSET 0)
            ELSE EXISTS (
                WITH RECURSIVE below AS (
                    SELECT run.id, 0 AS depth, false AS is_unfinished
                    UNION ALL
                    SELECT child.id, depth + 1,
                        child.finished_at IS NULL OR EXISTS (SELECT FROM queuety.jobs WHERE parent_run_id = child.id OFFSET 0)
                    FROM below, LATERAL (SELECT id, finished_at FROM queuety.runs WHERE parent_id = below.id OFFSET 0) AS child
                    WHERE depth < 8
                )
                SELECT FROM below WHERE is_unfinished)
            END));
END $$;

-- Those of its `descendants` whose results the run `holder` may still take. A machine can't wait for runs.
CREATE FUNCTION queuety.wanted_runs(holder bigint, descendants bigint[])
RETURNS SETOF bigint LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_holder queuety.runs;
BEGIN
    SELECT * INTO v_holder FROM queuety.runs WHERE id = holder;
    IF (SELECT is_machine FROM queuety.definitions WHERE hash = v_holder.definition) THEN
        RETURN;
    END IF;
    -- Those whose ids are anywhere in its state. One pattern finds them all in one pass.
    RETURN QUERY SELECT DISTINCT match[1]::bigint FROM regexp_matches(
        coalesce(v_holder.state, v_holder.initial_state), '\m(' || array_to_string(descendants, '|') || ')\M', 'g') AS match;
    -- A durable function may ask for the result of any that it has started since it last started over.
    IF v_holder.progress::jsonb ? 'body' THEN
        RETURN QUERY SELECT id FROM queuety.runs WHERE id = ANY (descendants) AND created_at >= coalesce((
            SELECT CASE kind WHEN 'started_over' THEN at END FROM queuety.history
            WHERE run_id = holder ORDER BY position LIMIT 1), '-infinity');
        RETURN;
    END IF;
    -- Those that its unfinished step started, since their ids reach the state only when that step completes.
    IF v_holder.status = 'failed' OR EXISTS (SELECT FROM queuety.jobs WHERE run_id = holder) THEN
        RETURN QUERY SELECT id FROM queuety.runs
        WHERE id = ANY (descendants) AND created_at <= coalesce(v_holder.finished_at, 'infinity')
            AND created_at >= coalesce((SELECT at FROM queuety.last_transition(holder)), '-infinity');
    END IF;
END $$;

CREATE FUNCTION queuety.last_transition(run bigint, OUT "position" integer, OUT at timestamptz)
LANGUAGE sql STABLE AS $$
    SELECT position, at FROM queuety.history WHERE run_id = run AND resume IS NOT NULL ORDER BY position DESC LIMIT 1
$$;

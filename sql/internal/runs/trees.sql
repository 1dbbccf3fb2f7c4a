-- A tree is a run with tree limits, together with all its descendants. Its row holds the limits and the counters.

-- `tree` is a Tree (engine/run.py). What a fork has inherited counts against its tree's limit too.
CREATE FUNCTION queuety.create_tree(run bigint, tree jsonb)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO queuety.trees (
        id, run_id, root_id, workflow, max_tree_cost_units, max_tree_spend, max_tree_workflows, cost_units, held_units, workflows)
    SELECT t.id, run, coalesce(r.root_id, run), t.workflow, t.max_tree_cost_units, t.max_tree_spend, t.max_tree_workflows,
        t.cost_units, t.held_units, t.workflows
    FROM jsonb_populate_record(NULL::queuety.trees, tree) AS t, queuety.runs AS r WHERE r.id = run;
    INSERT INTO queuety.meters (id, spend, inherited)
    VALUES ((tree -> 'id')::bigint, 0, coalesce((SELECT inherited FROM queuety.meters WHERE id = run), 0));
END $$;

-- Changes the limits that `limits` names, and keeps the others.
CREATE FUNCTION queuety.limit_tree(tree_id bigint, limits jsonb)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE queuety.trees AS t SET (max_tree_cost_units, max_tree_spend, max_tree_workflows) = (
        SELECT n.max_tree_cost_units, n.max_tree_spend, n.max_tree_workflows FROM jsonb_populate_record(t, limits) AS n)
    WHERE id = tree_id;
END $$;

-- If a limit refused the count, the other fields name it. If a tree was only locked, they are NULL.
CREATE TYPE queuety.tree_count AS (is_counted boolean, budget text, allowed bigint, needed numeric);

-- Adds to the counters of trees, all or none. A counter that goes down always fits, and so does a cleanup's cost.
CREATE FUNCTION queuety.count_in_trees(
    tree_ids bigint[], more_cost bigint, more_held bigint, more_workflows bigint, may_wait boolean,
    is_cleanup boolean DEFAULT false
) RETURNS queuety.tree_count LANGUAGE plpgsql AS $$
DECLARE
    v_id bigint;
    v_tree queuety.trees;
    v_cost numeric;
BEGIN
    -- An ancestor's id is lower, so every caller locks in the same order.
    FOREACH v_id IN ARRAY tree_ids LOOP
        IF may_wait THEN
            SELECT * INTO v_tree FROM queuety.trees WHERE id = v_id FOR NO KEY UPDATE;
            IF NOT FOUND AND greatest(more_cost + more_held, more_workflows) > 0 THEN
                RAISE no_data_found USING MESSAGE = format('the limits of the tree %s are not stored, so nothing more may start in it', v_id);
            END IF;
        ELSE
            SELECT * INTO v_tree FROM queuety.trees WHERE id = v_id FOR NO KEY UPDATE SKIP LOCKED;
            IF NOT FOUND THEN
                RETURN (false, NULL, NULL, NULL)::queuety.tree_count;
            END IF;
        END IF;
        v_cost := v_tree.cost_units::numeric + v_tree.held_units + more_cost + more_held;
        IF more_cost + more_held > 0 AND v_cost > v_tree.max_tree_cost_units AND NOT is_cleanup THEN
            RETURN (false, 'max_tree_cost_units', v_tree.max_tree_cost_units, v_cost)::queuety.tree_count;
        ELSIF more_workflows > 0 AND v_tree.workflows + more_workflows > v_tree.max_tree_workflows THEN
            RETURN (false, 'max_tree_workflows', v_tree.max_tree_workflows, v_tree.workflows + more_workflows)::queuety.tree_count;
        END IF;
    END LOOP;
    UPDATE queuety.trees SET cost_units = cost_units + more_cost, held_units = held_units + more_held,
        workflows = workflows + more_workflows
    WHERE id = ANY (tree_ids);
    RETURN (true, NULL, NULL, NULL)::queuety.tree_count;
END $$;

-- `uses` is a list of TreeUse (storage/commit.py). Returns `run_ids` with NULL for the moves that were not counted.
CREATE FUNCTION queuety.count_moves_in_trees(uses jsonb, run_ids bigint[], may_wait boolean)
RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    v_use record;
BEGIN
    FOR v_use IN
        SELECT * FROM jsonb_to_recordset(uses) AS use (
            move integer, trees bigint[], cost_units bigint, held_units bigint, workflows bigint, is_cleanup boolean)
    LOOP
        CONTINUE WHEN run_ids[v_use.move] IS NULL;
        IF NOT (queuety.count_in_trees(
            v_use.trees, v_use.cost_units, v_use.held_units, v_use.workflows, may_wait, v_use.is_cleanup
        )).is_counted THEN
            run_ids[v_use.move] := NULL;
        END IF;
    END LOOP;
    RETURN run_ids;
END $$;

-- Counts the runs that a handler dispatches.
--
-- `writer` is the open transaction that has made them, if that is not this one. Then this waits only 100 ms for a
-- tree before it raises lock_not_available, and it notes the count, which is given back if `writer` rolls back.
CREATE FUNCTION queuety.count_descendants(tree_ids bigint[], workflows bigint, writer xid8)
RETURNS queuety.tree_count LANGUAGE plpgsql AS $$
DECLARE
    v_count queuety.tree_count;
BEGIN
    IF writer IS NOT NULL THEN
        PERFORM set_config('lock_timeout', '100ms', true);
    END IF;
    v_count := queuety.count_in_trees(tree_ids, 0, 0, workflows, true);
    IF NOT v_count.is_counted THEN
        PERFORM queuety.uncount_rolled_back(true, tree_ids[1]);
        v_count := queuety.count_in_trees(tree_ids, 0, 0, workflows, true);
    END IF;
    IF v_count.is_counted AND writer IS NOT NULL THEN
        INSERT INTO queuety.uncommitted_descendants (transaction, trees, workflows) VALUES (writer, tree_ids, workflows);
    END IF;
    RETURN v_count;
END $$;

-- Adds a plain job's cost to the trees of the run that it belongs to, as the job first starts. It waits for no tree.
CREATE FUNCTION queuety.count_job_in_trees(job bigint)
RETURNS queuety.tree_count LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    v_job record;
    v_count queuety.tree_count;
BEGIN
    SELECT cost_units, is_counted, (SELECT trees FROM queuety.runs WHERE id = j.parent_run_id) AS trees INTO v_job
    FROM queuety.jobs AS j WHERE id = job FOR NO KEY UPDATE SKIP LOCKED;
    IF NOT FOUND OR v_job.is_counted OR v_job.trees IS NULL THEN
        RETURN (FOUND, NULL, NULL, NULL)::queuety.tree_count;
    END IF;
    v_count := queuety.count_in_trees(v_job.trees, v_job.cost_units, 0, 0, false);
    UPDATE queuety.jobs SET is_counted = true WHERE id = job AND v_count.is_counted;
    RETURN v_count;
END $$;

-- Gives trees back the descendants whose dispatch was rolled back, and forgets those that committed.
CREATE FUNCTION queuety.uncount_rolled_back(may_wait boolean, outermost_tree bigint DEFAULT NULL)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v record;
BEGIN
    FOR v IN
        -- A restored dump may hold ids from this cluster's future, which pg_xact_status refuses.
        SELECT ctid AS tid, trees, workflows,
            CASE WHEN transaction < pg_snapshot_xmax(pg_current_snapshot()) THEN pg_xact_status(transaction)
                ELSE 'in progress' END AS status
        FROM queuety.uncommitted_descendants WHERE outermost_tree IS NULL OR trees[1] = outermost_tree
        ORDER BY trees FOR UPDATE SKIP LOCKED
    LOOP
        CONTINUE WHEN v.status = 'in progress';
        IF v.status = 'aborted' THEN
            v.trees := ARRAY(SELECT id FROM queuety.trees WHERE id = ANY (v.trees) ORDER BY id);  -- Some may be deleted.
            CONTINUE WHEN NOT (queuety.count_in_trees(v.trees, 0, 0, -v.workflows, may_wait)).is_counted;
        END IF;
        DELETE FROM queuety.uncommitted_descendants WHERE ctid = v.tid;
    END LOOP;
END $$;

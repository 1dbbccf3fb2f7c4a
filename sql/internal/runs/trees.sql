-- Counts use against trees, all or none. Returns NULL, or what stopped it: [budget, limit, needed], or
-- [] if a row was locked and `waits` is false. Use that goes down always fits.
CREATE FUNCTION queuety.count_in_trees(
    ids bigint[], more_cost bigint, more_held bigint, more_workflows bigint,
    is_checked boolean, waits boolean
) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    v_id bigint;
    v queuety.trees;
BEGIN
    -- An ancestor's id is lower, so every caller locks in the same order.
    FOREACH v_id IN ARRAY ids LOOP
        IF waits THEN
            SELECT * INTO v FROM queuety.trees WHERE id = v_id FOR NO KEY UPDATE;
        ELSE
            SELECT * INTO v FROM queuety.trees WHERE id = v_id FOR NO KEY UPDATE SKIP LOCKED;
            IF NOT FOUND THEN
                RETURN '[]';
            END IF;
        END IF;
        CONTINUE WHEN NOT is_checked;
        IF more_cost + more_held > 0 AND v.cost_units::numeric + v.held_units + more_cost + more_held > v.max_tree_cost_units THEN
            RETURN json_build_array('max_tree_cost_units', v.max_tree_cost_units, v.cost_units::numeric + v.held_units + more_cost + more_held);
        ELSIF more_workflows > 0 AND v.workflows + more_workflows > v.max_tree_workflows THEN
            RETURN json_build_array('max_tree_workflows', v.max_tree_workflows, v.workflows + more_workflows);
        END IF;
    END LOOP;
    UPDATE queuety.trees SET cost_units = cost_units + more_cost, held_units = held_units + more_held,
        workflows = workflows + more_workflows
    WHERE id = ANY (ids);
    RETURN NULL;
END $$;

-- Gives trees back the descendants whose dispatch was rolled back, and forgets those that committed.
CREATE FUNCTION queuety.uncount_rolled_back(waits boolean, tree bigint DEFAULT NULL)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v record;
BEGIN
    FOR v IN
        -- A restored dump may hold ids from this cluster's future, which pg_xact_status refuses.
        SELECT ctid AS tid, trees, workflows,
            CASE WHEN transaction < pg_snapshot_xmax(pg_current_snapshot()) THEN pg_xact_status(transaction)
                ELSE 'in progress' END AS status
        FROM queuety.uncommitted_descendants WHERE tree IS NULL OR trees[1] = tree
        ORDER BY trees FOR UPDATE SKIP LOCKED
    LOOP
        CONTINUE WHEN v.status = 'in progress';
        IF v.status = 'aborted' AND EXISTS (SELECT FROM queuety.trees WHERE id = v.trees[1]) THEN
            CONTINUE WHEN queuety.count_in_trees(v.trees, 0, 0, -v.workflows, false, waits) IS NOT NULL;
        END IF;
        DELETE FROM queuety.uncommitted_descendants WHERE ctid = v.tid;
    END LOOP;
END $$;

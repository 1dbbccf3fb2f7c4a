-- The functions in this folder turn off sequential scans, since a plan that a connection made while a table was
-- small would later read all of it.

-- Removes finished jobs with all that they stored, and returns how many.
CREATE FUNCTION queuety.delete_jobs(ids bigint[])
RETURNS integer LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    v_plain bigint[];
    v_held_keys text[];
BEGIN
    WITH gone AS (DELETE FROM queuety.finished_jobs WHERE id = ANY (ids) RETURNING id, run_id, status, order_key)
    SELECT array_agg(id), array_agg(id) FILTER (WHERE run_id IS NULL), array_agg(order_key) FILTER (WHERE status = 'buried')
    INTO ids, v_plain, v_held_keys FROM gone;
    PERFORM queuety.note_keys(v_held_keys);
    DELETE FROM queuety.attachments WHERE owner_id = ANY (ids) AND kind <> 'run_artifact';
    DELETE FROM queuety.chunks WHERE stream_id = ANY (v_plain) AND run_id IS NULL;
    RETURN coalesce(cardinality(ids), 0);
END $$;

-- Runs are deleted by one transaction at a time. Two that deleted a parent and its child could each count on
-- the other's run to link the rest of the tree.
CREATE FUNCTION queuety.lock_run_deletion()
RETURNS void LANGUAGE sql AS $$ SELECT pg_advisory_xact_lock(hashtext('queuety.run deletion'), 0) $$;

-- Removes those of the runs that have ended, with all that they stored but their idempotency keys. Returns how many.
CREATE FUNCTION queuety.delete_runs(ids bigint[])
RETURNS integer LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    v_parents bigint[];
    v_roots bigint[];
BEGIN
    PERFORM queuety.lock_run_deletion();
    WITH gone AS (
        DELETE FROM queuety.runs WHERE id = ANY (ARRAY(
            SELECT id FROM queuety.runs WHERE id = ANY (ids) AND finished_at IS NOT NULL FOR UPDATE SKIP LOCKED))
        RETURNING id, parent_id, root_id, idempotency_key, account, tags
    ), owned AS (
        -- The key stays, and must still be found if its owner is erased.
        UPDATE queuety.workflow_dispatch_keys AS k SET account = gone.account, tags = gone.tags FROM gone
        WHERE k.idempotency_key = gone.idempotency_key AND k.workflow_id = gone.id AND num_nonnulls(gone.account, gone.tags) > 0
    )
    SELECT array_agg(id), array_agg(parent_id), array_agg(DISTINCT coalesce(root_id, id)) INTO ids, v_parents, v_roots FROM gone;
    PERFORM queuety.relink_children(ids, v_parents);
    PERFORM queuety.delete_jobs(ARRAY(SELECT id FROM queuety.finished_jobs WHERE run_id = ANY (ids)));
    DELETE FROM queuety.meters WHERE id = ANY (ids);
    DELETE FROM queuety.history WHERE run_id = ANY (ids);
    DELETE FROM queuety.signals WHERE run_id = ANY (ids);
    DELETE FROM queuety.inbox WHERE run_id = ANY (ids);
    DELETE FROM queuety.arrivals WHERE run_id = ANY (ids);
    DELETE FROM queuety.chunks WHERE run_id = ANY (ids);
    DELETE FROM queuety.attachments WHERE owner_id = ANY (ids) AND kind = 'run_artifact';
    -- Trees below a root that lives on are left to delete_unused_trees.
    PERFORM queuety.delete_trees(ARRAY(
        SELECT id FROM queuety.trees AS t WHERE root_id = ANY (v_roots)
            AND NOT EXISTS (SELECT FROM queuety.runs WHERE root_id = t.root_id)
            AND NOT EXISTS (SELECT FROM queuety.runs WHERE id = t.root_id)));
    RETURN coalesce(cardinality(ids), 0);
END $$;

-- Hands the children of deleted runs to their nearest ancestor that is still stored, so that cancelling that
-- ancestor's descendants still reaches them. `parents` has the parent of each of `deleted`.
CREATE FUNCTION queuety.relink_children(deleted bigint[], parents bigint[])
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_deleted bigint;
    v_ancestor bigint;
BEGIN
    FOR v_deleted IN SELECT DISTINCT parent_id FROM queuety.runs WHERE parent_id = ANY (deleted) LOOP
        v_ancestor := v_deleted;
        WHILE v_ancestor = ANY (deleted) LOOP
            v_ancestor := parents[array_position(deleted, v_ancestor)];
        END LOOP;
        IF EXISTS (SELECT FROM queuety.runs WHERE id = v_ancestor) THEN
            UPDATE queuety.runs SET parent_id = v_ancestor WHERE parent_id = v_deleted;
        END IF;
    END LOOP;
END $$;

CREATE FUNCTION queuety.delete_trees(ids bigint[])
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM queuety.trees WHERE id = ANY (ids);
    DELETE FROM queuety.meters WHERE id = ANY (ids);
END $$;

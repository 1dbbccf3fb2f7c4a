-- Why the body of a durable function can't be claimed, if live workers have only other versions of it.
--
-- It is a function, since in the view it would be set up for every read. It runs as its owner, like those in survey.sql.
CREATE FUNCTION queuety.why_body_waits(run bigint, definition_hash text)
RETURNS text LANGUAGE plpgsql STABLE SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    -- Appending '' hides the status from the planner, which would otherwise search all pending jobs.
    v_pending text[] := ARRAY(SELECT handler FROM queuety.jobs WHERE run_id = run AND status || '' = 'pending');
BEGIN
    IF v_pending = '{}' THEN
        RETURN NULL;
    END IF;
    RETURN (SELECT why FROM queuety.missing_versions WHERE hash = definition_hash AND handler = ANY (v_pending));
END $$;

-- Workflow runs and machines alike. The tree is the innermost that the run counts against.
CREATE VIEW queuety.run_status AS
SELECT r.id, d.name, d.is_machine, r.status,
    -- The result would take on the hash's collation, and an upgrade can't change that of a view's column.
    coalesce(r.error, CASE WHEN d.is_durable AND r.finished_at IS NULL
        THEN queuety.why_body_waits(r.id, r.definition) COLLATE "default" END) AS error,
    CASE WHEN r.status <> 'completed' OR d.is_machine THEN coalesce((p ->> 'position')::integer, 0) END AS current_step,
    r.step_name AS current_step_name,
    d.version AS definition_version, r.definition AS definition_hash, r.idempotency_key, r.parent_id,
    coalesce(r.root_id, r.id) AS root_id, r.account, r.tags, r.created_at, r.updated_at, r.finished_at, r.wake_at, r.deadline_at,
    (p -> 'tally' ->> 'total')::integer AS parts_total,
    CASE WHEN p ? 'tally' THEN coalesce((p -> 'tally' ->> 'succeeded')::integer, 0) END AS parts_succeeded,
    CASE WHEN p ? 'tally' THEN coalesce((p -> 'tally' ->> 'failed')::integer, 0) END AS parts_failed,
    coalesce((p ->> 'transitions')::bigint, 0) AS transitions,
    coalesce((p ->> 'cost_units')::bigint, 0) AS cost_units,
    coalesce((SELECT spend FROM queuety.meters WHERE id = r.id), 0) AS spend,
    coalesce((p ->> 'started_workflows')::bigint, 0) AS started_workflows,
    CASE WHEN d.is_durable THEN coalesce((p -> 'body' ->> 'bytes')::integer, 0)
        ELSE octet_length(coalesce(r.state, r.initial_state)) END AS public_state_bytes,
    t.cost_units AS tree_cost_units, (SELECT spend FROM queuety.meters WHERE id = t.id) AS tree_spend, t.workflows AS tree_workflows,
    (caps ->> 'max_transitions')::bigint AS max_transitions,
    (caps ->> 'max_cost_units')::bigint AS max_cost_units,
    (caps ->> 'max_for_each_items')::bigint AS max_for_each_items,
    (caps ->> 'max_state_bytes')::bigint AS max_state_bytes,
    (caps ->> 'max_started_workflows')::bigint AS max_started_workflows,
    (caps ->> 'max_spend')::bigint AS max_spend,
    t.max_tree_cost_units, t.max_tree_spend, t.max_tree_workflows,
    coalesce(r.state, r.initial_state)::json AS state
FROM queuety.runs AS r
JOIN queuety.definitions AS d ON d.hash = r.definition
LEFT JOIN queuety.trees AS t ON t.id = r.trees[cardinality(r.trees)]
CROSS JOIN LATERAL (SELECT r.progress::jsonb AS p) AS parsed
CROSS JOIN LATERAL (SELECT d.limits || coalesce(p -> 'limits', '{}') AS caps) AS merged;

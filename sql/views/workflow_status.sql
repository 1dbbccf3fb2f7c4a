CREATE OR REPLACE VIEW queuety.workflow_status AS
SELECT id, name, status, error, current_step, current_step_name, definition_version, definition_hash,
    idempotency_key, parent_id, root_id, tags, created_at, updated_at, finished_at, wake_at, deadline_at,
    parts_total, parts_succeeded, parts_failed,
    transitions, cost_units, spend, started_workflows, public_state_bytes, tree_cost_units, tree_spend, tree_workflows,
    max_transitions, max_cost_units, max_for_each_items, max_state_bytes, max_started_workflows, max_spend,
    max_tree_cost_units, max_tree_spend, max_tree_workflows, state
FROM queuety.run_status WHERE NOT is_machine;

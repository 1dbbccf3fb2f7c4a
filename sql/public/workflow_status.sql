CREATE OR REPLACE VIEW queuety.workflow_status AS
SELECT id, name, status, error, current_step, current_step_name, definition_version, definition_hash,
    idempotency_key, parent_id, root_id, tags, created_at, updated_at, finished_at, wake_at, deadline_at,
    parts_total, parts_succeeded, parts_failed,
    transitions, cost_units, spend, started_workflows, public_state_bytes, tree_cost_units, tree_spend, tree_workflows,
    max_transitions, max_cost_units, max_for_each_items, max_state_bytes, max_started_workflows, max_spend,
    max_tree_cost_units, max_tree_spend, max_tree_workflows, state, account
FROM queuety.run_status WHERE NOT is_machine;

COMMENT ON VIEW queuety.workflow_status IS 'One row for each workflow run.';
COMMENT ON COLUMN queuety.workflow_status.id IS 'The id. Workflow runs and machines share one sequence.';
COMMENT ON COLUMN queuety.workflow_status.name IS 'The name of its definition.';
COMMENT ON COLUMN queuety.workflow_status.error IS 'Why it failed or was cancelled, or why it waits for a worker with other code.';
COMMENT ON COLUMN queuety.workflow_status.definition_version IS 'The version that its definition declares.';
COMMENT ON COLUMN queuety.workflow_status.definition_hash IS 'The SHA-256 of its definition.';
COMMENT ON COLUMN queuety.workflow_status.idempotency_key IS 'The key that it was dispatched with.';
COMMENT ON COLUMN queuety.workflow_status.parent_id IS 'The run that started it, or once that is deleted, its nearest stored ancestor.';
COMMENT ON COLUMN queuety.workflow_status.root_id IS 'The top of its tree; its own id if it has no parent.';
COMMENT ON COLUMN queuety.workflow_status.tags IS 'Its tags, an object of strings; NULL if it has none.';
COMMENT ON COLUMN queuety.workflow_status.created_at IS 'When it was dispatched.';
COMMENT ON COLUMN queuety.workflow_status.updated_at IS 'When it last changed.';
COMMENT ON COLUMN queuety.workflow_status.finished_at IS 'When it ended.';
COMMENT ON COLUMN queuety.workflow_status.wake_at IS 'When its delay or timeout ends.';
COMMENT ON COLUMN queuety.workflow_status.transitions IS 'The transitions that it has made.';
COMMENT ON COLUMN queuety.workflow_status.cost_units IS 'The cost of the work that it has completed.';
COMMENT ON COLUMN queuety.workflow_status.spend IS 'The sum of its own charges and its plain jobs'', without those of the runs below it. A fork starts at 0.';
COMMENT ON COLUMN queuety.workflow_status.started_workflows IS 'The children that start_workflows and start_agents have made.';
COMMENT ON COLUMN queuety.workflow_status.public_state_bytes IS 'The size of its state as compact JSON.';
COMMENT ON COLUMN queuety.workflow_status.tree_cost_units IS 'The cost of the nearest limited tree that it counts against; NULL if there is none.';
COMMENT ON COLUMN queuety.workflow_status.tree_spend IS 'The spend of that tree.';
COMMENT ON COLUMN queuety.workflow_status.tree_workflows IS 'The descendants in that tree.';
COMMENT ON COLUMN queuety.workflow_status.max_transitions IS 'The limit on transitions. Each limit is NULL where unset.';
COMMENT ON COLUMN queuety.workflow_status.max_cost_units IS 'The limit on cost_units.';
COMMENT ON COLUMN queuety.workflow_status.max_for_each_items IS 'The limit on the length of one fan-out.';
COMMENT ON COLUMN queuety.workflow_status.max_state_bytes IS 'The limit on public_state_bytes.';
COMMENT ON COLUMN queuety.workflow_status.max_started_workflows IS 'The limit on started_workflows.';
COMMENT ON COLUMN queuety.workflow_status.max_spend IS 'The limit on spend.';
COMMENT ON COLUMN queuety.workflow_status.max_tree_cost_units IS 'The limit on tree_cost_units.';
COMMENT ON COLUMN queuety.workflow_status.max_tree_spend IS 'The limit on tree_spend.';
COMMENT ON COLUMN queuety.workflow_status.max_tree_workflows IS 'The limit on tree_workflows.';
COMMENT ON COLUMN queuety.workflow_status.state IS 'Its present state.';
COMMENT ON COLUMN queuety.workflow_status.status IS 'running, paused, waiting_for_signal, waiting_for_workflows, compensating, completed, failed or cancelled.';
COMMENT ON COLUMN queuety.workflow_status.current_step IS 'The position of the step that it is at, from 0; NULL once it has completed.';
COMMENT ON COLUMN queuety.workflow_status.current_step_name IS 'The name of that step.';
COMMENT ON COLUMN queuety.workflow_status.deadline_at IS 'When must_complete_within runs out.';
COMMENT ON COLUMN queuety.workflow_status.parts_total IS 'The branches or runs that its step waits for.';
COMMENT ON COLUMN queuety.workflow_status.parts_succeeded IS 'How many of those have succeeded.';
COMMENT ON COLUMN queuety.workflow_status.parts_failed IS 'How many of those have failed.';
COMMENT ON COLUMN queuety.workflow_status.account IS 'The account that its charges count against.';

CREATE OR REPLACE VIEW queuety.machine_status AS
SELECT id, name, status, error, current_step_name AS current_state, definition_version, definition_hash,
    idempotency_key, parent_id, root_id, tags, created_at, updated_at, finished_at, wake_at,
    transitions, cost_units, spend, started_workflows, public_state_bytes, tree_cost_units, tree_spend, tree_workflows,
    max_transitions, max_cost_units, max_for_each_items, max_state_bytes, max_started_workflows, max_spend,
    max_tree_cost_units, max_tree_spend, max_tree_workflows, state, account
FROM queuety.run_status WHERE is_machine;

COMMENT ON VIEW queuety.machine_status IS 'One row for each machine. Its other columns are as in workflow_status.';
COMMENT ON COLUMN queuety.machine_status.status IS 'running, waiting_event, completed, failed or cancelled.';
COMMENT ON COLUMN queuety.machine_status.current_state IS 'The name of the state that it is in.';

DO $$
DECLARE
    v_column record;
BEGIN
    FOR v_column IN
        SELECT w.attname, col_description(w.attrelid, w.attnum) AS comment
        FROM pg_attribute AS w JOIN pg_attribute AS m USING (attname)
        WHERE w.attrelid = 'queuety.workflow_status'::regclass AND m.attrelid = 'queuety.machine_status'::regclass
            AND w.attname <> 'status'
    LOOP
        EXECUTE format('COMMENT ON COLUMN queuety.machine_status.%I IS %L', v_column.attname, v_column.comment);
    END LOOP;
END $$;

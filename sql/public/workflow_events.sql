-- A run's start and its completion are not stored apart from the run.
CREATE OR REPLACE VIEW queuety.workflow_events AS
SELECT id AS workflow_id, 0 AS position, NULL::integer AS transition, 'started' AS kind, NULL AS step_name,
    created_at AS at, NULL AS detail, initial_state::json AS output, NULL::json AS changes
FROM queuety.runs
UNION ALL
SELECT run_id, position, CASE WHEN resume IS NOT NULL THEN transition END, kind, step_name, at, detail,
    coalesce(patch, refused_output)::json, changes::json
FROM queuety.history
UNION ALL
SELECT id, coalesce((progress::jsonb ->> 'entries')::integer, 0) + 1, NULL::integer, 'completed', NULL, finished_at, NULL, NULL::json, NULL::json
FROM queuety.runs WHERE status = 'completed';

COMMENT ON VIEW queuety.workflow_events IS 'The timeline of each workflow run and machine.';
COMMENT ON COLUMN queuety.workflow_events.workflow_id IS 'The id of the run or machine.';
COMMENT ON COLUMN queuety.workflow_events.position IS 'The order within the run. Its start is 0.';
COMMENT ON COLUMN queuety.workflow_events.transition IS 'The number of a transition, from 1, as state_at and fork take it; NULL for other entries.';
COMMENT ON COLUMN queuety.workflow_events.kind IS 'What happened, such as started, transition, signal, event, paused, retried, limits, failed or completed.';
COMMENT ON COLUMN queuety.workflow_events.step_name IS 'The step or state that it happened in.';
COMMENT ON COLUMN queuety.workflow_events.at IS 'When it happened.';
COMMENT ON COLUMN queuety.workflow_events.detail IS 'More about it, such as a signal''s name or an error.';
COMMENT ON COLUMN queuety.workflow_events.output IS 'What was merged into the state, or was refused as too large. For the start, the initial state.';
COMMENT ON COLUMN queuety.workflow_events.changes IS 'For a large value that changed only in part, a list of those changes. Its key is then left out of output.';

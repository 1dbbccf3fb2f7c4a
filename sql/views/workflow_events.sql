-- A run's start and its completion are not stored apart from the run.
CREATE OR REPLACE VIEW queuety.workflow_events AS
SELECT id AS workflow_id, 0 AS position, NULL::integer AS transition, 'started' AS kind, NULL AS step_name,
    created_at AS at, NULL AS detail, initial_state::json AS output
FROM queuety.runs
UNION ALL
SELECT run_id, position, CASE WHEN resume IS NOT NULL THEN transition END, kind, step_name, at, detail,
    coalesce(patch, refused_output)::json
FROM queuety.history
UNION ALL
SELECT id, coalesce((progress::jsonb ->> 'entries')::integer, 0) + 1, NULL::integer, 'completed', NULL, finished_at, NULL, NULL::json
FROM queuety.runs WHERE status = 'completed';

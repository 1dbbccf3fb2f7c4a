CREATE OR REPLACE VIEW queuety.waiting_jobs AS
SELECT j.id, j.handler AS name, j.queue, (queuety.priorities())[j.priority] AS priority, j.concurrency_group,
    j.cost_units, j.rate_units, j.run_id AS workflow_id, j.created_at, why.*
FROM queuety.jobs AS j, LATERAL queuety.explain_job(j.id) AS why
WHERE j.status <> 'processing';

COMMENT ON VIEW queuety.waiting_jobs IS 'One row for each job that has neither finished nor is running, with the reason. Each row is worked out as it is read, so filter or limit a query of a large backlog.';
COMMENT ON COLUMN queuety.waiting_jobs.id IS 'The job''s id.';
COMMENT ON COLUMN queuety.waiting_jobs.name IS 'The name of its handler.';
COMMENT ON COLUMN queuety.waiting_jobs.queue IS 'Its queue.';
COMMENT ON COLUMN queuety.waiting_jobs.priority IS 'low, normal, high or urgent.';
COMMENT ON COLUMN queuety.waiting_jobs.concurrency_group IS 'Its group.';
COMMENT ON COLUMN queuety.waiting_jobs.cost_units IS 'What it holds of its queue''s and its group''s budget while it runs.';
COMMENT ON COLUMN queuety.waiting_jobs.rate_units IS 'What each start takes from a rate.';
COMMENT ON COLUMN queuety.waiting_jobs.workflow_id IS 'The run or machine that it belongs to.';
COMMENT ON COLUMN queuety.waiting_jobs.created_at IS 'When it was dispatched.';
COMMENT ON COLUMN queuety.waiting_jobs.reason IS 'scheduled, backoff, after, debounce, ordered, behind_buried, batch, oversized, queue_paused, group_paused, group_limit, queue_budget, group_budget, queue_rate, group_rate, handler_rate, no_worker, needs_other_code, unfilled, no_slot, memory, system_memory, time, ramp, suspect, or ready if it only waits for its turn.';
COMMENT ON COLUMN queuety.waiting_jobs.detail IS 'The reason as a sentence, with its numbers.';
COMMENT ON COLUMN queuety.waiting_jobs.scope IS 'What refuses it: queue:NAME, group:NAME or handler:NAME.';
COMMENT ON COLUMN queuety.waiting_jobs.used IS 'The units or jobs in use there.';
COMMENT ON COLUMN queuety.waiting_jobs.reserved IS 'The units reserved there for jobs ahead of it.';
COMMENT ON COLUMN queuety.waiting_jobs.allowed IS 'The budget, rate or concurrency limit there.';
COMMENT ON COLUMN queuety.waiting_jobs.needed IS 'What this job would take of it.';
COMMENT ON COLUMN queuety.waiting_jobs.until IS 'When the wait ends, if a time, a rate or a timed pause is the reason.';

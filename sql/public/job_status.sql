CREATE OR REPLACE VIEW queuety.job_status AS
SELECT id, handler AS name, status, queue, (queuety.priorities())[priority] AS priority, concurrency_group,
    concurrency_limit, cost_units, rate_units, attempts, max_attempts, error, traceback, run_id AS workflow_id,
    step_name, index, after_id, worker_id, created_at, run_at, started_at, finished_at,
    (SELECT least(coalesce(sum(amount), 0), 9223372036854775807)::bigint FROM queuety.charges WHERE job_id = j.id) AS spend,
    (SELECT value::json FROM queuety.attachments WHERE owner_id = j.id AND kind = 'progress') AS progress,
    payload::json AS payload, result::json AS result,
    coalesce(account, CASE WHEN run_id IS NOT NULL THEN (SELECT account FROM queuety.runs WHERE id = j.run_id) END) AS account,
    coalesce(tags, CASE WHEN run_id IS NOT NULL THEN (SELECT tags FROM queuety.runs WHERE id = j.run_id) END) AS tags,
    parent_run_id AS parent_workflow_id,
    CASE WHEN uses_groups IS NOT NULL THEN (
        SELECT jsonb_object_agg(name, units) FROM unnest(uses_groups, uses_units) AS used (name, units)) END AS uses,
    queuety.ordered_by(order_key) AS ordered_by, batch_id
FROM queuety.all_jobs AS j
-- Always true. It lets the planner leave the unfinished jobs out of a list of completed or buried ones.
WHERE is_finished OR status NOT IN ('completed', 'buried');

COMMENT ON VIEW queuety.job_status IS 'One row for each job that is not purged, finished or not.';
COMMENT ON COLUMN queuety.job_status.id IS 'The job''s id.';
COMMENT ON COLUMN queuety.job_status.name IS 'The name of its handler.';
COMMENT ON COLUMN queuety.job_status.queue IS 'Its queue.';
COMMENT ON COLUMN queuety.job_status.priority IS 'low, normal, high or urgent.';
COMMENT ON COLUMN queuety.job_status.concurrency_group IS 'Its group.';
COMMENT ON COLUMN queuety.job_status.cost_units IS 'What it holds of its queue''s and its group''s budget while it runs.';
COMMENT ON COLUMN queuety.job_status.rate_units IS 'What each start takes from a rate.';
COMMENT ON COLUMN queuety.job_status.workflow_id IS 'The run or machine that it belongs to.';
COMMENT ON COLUMN queuety.job_status.created_at IS 'When it was dispatched.';
COMMENT ON COLUMN queuety.job_status.status IS 'scheduled, pending, processing, completed, buried or cancelled.';
COMMENT ON COLUMN queuety.job_status.concurrency_limit IS 'It waits while its group runs this many jobs.';
COMMENT ON COLUMN queuety.job_status.attempts IS 'The attempts that it has begun.';
COMMENT ON COLUMN queuety.job_status.max_attempts IS 'The attempts that it may make.';
COMMENT ON COLUMN queuety.job_status.error IS 'The error of its last failed attempt, or why it was cancelled.';
COMMENT ON COLUMN queuety.job_status.traceback IS 'The traceback of that error.';
COMMENT ON COLUMN queuety.job_status.step_name IS 'The step or state that it runs.';
COMMENT ON COLUMN queuety.job_status.index IS 'Its place among the branches of a fan-out, from 0.';
COMMENT ON COLUMN queuety.job_status.after_id IS 'The job that it runs after.';
COMMENT ON COLUMN queuety.job_status.worker_id IS 'The worker that runs it.';
COMMENT ON COLUMN queuety.job_status.run_at IS 'When it is due, if it was delayed or backs off.';
COMMENT ON COLUMN queuety.job_status.started_at IS 'When its latest attempt began.';
COMMENT ON COLUMN queuety.job_status.finished_at IS 'When it ended.';
COMMENT ON COLUMN queuety.job_status.spend IS 'The sum of its charges, over all attempts.';
COMMENT ON COLUMN queuety.job_status.progress IS 'What its handler last reported as progress.';
COMMENT ON COLUMN queuety.job_status.payload IS 'Its arguments.';
COMMENT ON COLUMN queuety.job_status.result IS 'What its handler returned.';
COMMENT ON COLUMN queuety.job_status.account IS 'The account that its charges count against.';
COMMENT ON COLUMN queuety.job_status.tags IS 'Its tags, or its run''s, as an object of strings; NULL if it has none.';
COMMENT ON COLUMN queuety.job_status.parent_workflow_id IS 'For a plain job: the run or machine that it belongs to, because a handler of that dispatched it.';
COMMENT ON COLUMN queuety.job_status.uses IS 'What it takes from each group in its uses, by the group''s name.';
COMMENT ON COLUMN queuety.job_status.ordered_by IS 'The key that keeps it in order. A step or a durable function''s call loses it when it ends.';
COMMENT ON COLUMN queuety.job_status.batch_id IS 'While it runs in a batch: the id of that batch''s first item.';

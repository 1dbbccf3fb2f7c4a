-- Jobs that were completed in a transaction whose older snapshot may have hidden a job that waits for them.
-- promote_jobs looks for such dependents once more, and then deletes the row.
CREATE TABLE queuety.jobs_to_recheck (job_id bigint PRIMARY KEY);

WITH moved AS (DELETE FROM queuety.inbox WHERE run_id = 0 RETURNING other_id)
INSERT INTO queuety.jobs_to_recheck SELECT DISTINCT other_id FROM moved;

ALTER TABLE queuety.inbox DROP CONSTRAINT inbox_kind_check;
UPDATE queuety.inbox SET kind = 'tell_waiters' WHERE kind = 'nudge';
ALTER TABLE queuety.inbox
    ADD CONSTRAINT inbox_kind_check CHECK (kind IN ('ended', 'cancel', 'cancel_tree', 'retry', 'tell_waiters')),
    ADD CONSTRAINT inbox_ended_check CHECK (kind <> 'ended' OR num_nulls(epoch, other_id, other_status) = 0);

-- Two things in a run's progress now have fields of their own: that its hook is still to run, which was a -1 among
-- the steps to undo, and the tree limit that made it fail, which was only in the text of its error. They matter to
-- runs that are cleaning up, each of which has a job or a wait, and to failed runs that another is waiting for.
UPDATE queuety.runs SET progress = (
    SELECT (
        p
        || CASE WHEN p #> '{ending, left}' @> '-1' THEN jsonb_build_object(
            'ending', (p -> 'ending') || jsonb_build_object('left', (p #> '{ending, left}') - 0, 'has_hook_left', true))
        ELSE '{}' END
        || CASE WHEN exceeded IS NOT NULL THEN jsonb_build_object(
            'exceeded', jsonb_build_object('budget', exceeded[1], 'limit', exceeded[2]::numeric, 'needed', exceeded[3]::numeric))
        ELSE '{}' END
    )::text
    FROM (SELECT progress::jsonb AS p, regexp_match(error, '(max_tree_\w+) is (\d+), but (\d+)') AS exceeded) AS old)
WHERE status IN ('compensating', 'failed') AND id = ANY (ARRAY(
    SELECT run_id FROM queuety.jobs WHERE role = 'undo'
    UNION SELECT waiter_id FROM queuety.waits
    UNION SELECT run_id FROM queuety.waits));

-- How large values of the state changed, where `patch` would have repeated most of them.
ALTER TABLE queuety.history ADD changes text;

-- Retention deletes the definitions that have not been used for a while.
ALTER TABLE queuety.definitions ADD used_at timestamptz NOT NULL DEFAULT now();
CREATE INDEX definitions_used ON queuety.definitions (used_at);

-- The name of the workflow whose limits a tree holds. Later runs of that workflow in the tree share it.
ALTER TABLE queuety.trees ADD workflow text;

-- With `finished_at`, one lookup tells whether a root has unfinished descendants, however many have ended.
DROP INDEX queuety.runs_of_root;
CREATE INDEX runs_of_root ON queuety.runs (root_id, finished_at) WHERE root_id IS NOT NULL;

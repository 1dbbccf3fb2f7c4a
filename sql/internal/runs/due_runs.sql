-- The runs whose timer or deadline has passed, and those with a message in their inbox. It leaves out `skipped`,
-- which the worker can't move for now, and the runs that another transaction holds. Those would crowd out the rest.
CREATE FUNCTION queuety.find_due_runs(at timestamptz, most integer, skipped bigint[])
RETURNS bigint[] LANGUAGE plpgsql AS $$
BEGIN
    -- NOT IN with a subquery is a lookup in a hash table, where <> ALL would go through the array for each row.
    RETURN ARRAY(
        SELECT id FROM queuety.runs WHERE least(wake_at, deadline_at) <= at AND id NOT IN (SELECT unnest(skipped))
        ORDER BY least(wake_at, deadline_at) LIMIT most FOR NO KEY UPDATE SKIP LOCKED
    ) || ARRAY(
        SELECT DISTINCT run_id FROM queuety.inbox WHERE run_id NOT IN (SELECT unnest(skipped)) ORDER BY run_id LIMIT most);
END $$;

-- Puts in each run's `error` why a worker has left it to another. The run's next move overwrites that.
-- A run that has moved on from the revision given, if one is, is left as it is.
-- A run that has failed or was cancelled keeps its own cause, and one that is locked is not waited for.
CREATE FUNCTION queuety.note_why_runs_wait(run_ids bigint[], revisions bigint[], causes text[])
RETURNS void LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    v_error text;
BEGIN
    FOR k IN 1 .. cardinality(run_ids) LOOP
        v_error := 'It waits for a worker that can move it. ' || causes[k];
        UPDATE queuety.runs SET error = v_error WHERE id = (
            SELECT id FROM queuety.runs
            WHERE id = run_ids[k] AND revision = coalesce(revisions[k], revision)
                AND finished_at IS NULL AND status <> 'compensating' AND error IS DISTINCT FROM v_error
            FOR NO KEY UPDATE SKIP LOCKED);
    END LOOP;
END $$;

-- Creates the children of a StartChildren effect. If it brings their first move, their first jobs are added too.
-- Otherwise they are due at once, and the first 500 are returned, so that the caller moves them with no delay.
CREATE FUNCTION queuety.start_children(parent bigint, children jsonb, at timestamptz)
RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    v_ids bigint[] := queuety.id_array(children -> 'ids');
    -- These are read into variables so that they are not looked up in the document again for each child.
    v_definition text := children ->> 'definition';
    v_progress text := children ->> 'progress';
    v_inherited text := children ->> 'inherited';
    v_first_move jsonb := children -> 'first_move';
    v_status text := coalesce(v_first_move ->> 'status', 'running');
    v_step_name text := v_first_move ->> 'step_name';
    v_parent record;
BEGIN
    SELECT root_id, trees, coalesce(children ->> 'account', account) AS account, coalesce(children -> 'tags', tags) AS tags, trace
    INTO v_parent FROM queuety.runs WHERE id = parent;
    INSERT INTO queuety.runs (
        id, created_at, updated_at, definition, status, step_name, progress, initial_state,
        wake_at, parent_id, root_id, trees, account, tags, trace)
    SELECT child_id, at, at, v_definition, v_status, v_step_name, v_progress, v_inherited || own,
        CASE WHEN v_first_move IS NULL THEN at END, parent, coalesce(v_parent.root_id, parent),
        v_parent.trees, v_parent.account, v_parent.tags, v_parent.trace
    FROM ROWS FROM (unnest(v_ids), jsonb_array_elements_text(children -> 'own')) AS child (child_id, own);

    IF v_first_move IS NULL THEN
        RETURN v_ids[:500];
    ELSIF v_first_move -> 'jobs' <> '[]' THEN
        PERFORM queuety.add_jobs(
            jsonb_path_query_array(v_first_move, '$.jobs[*].spec'), array_agg(job ->> 'payload'), array_agg(number::integer),
            run_ids => array_agg(child_id), epochs => array_agg((job ->> 'epoch')::integer),
            indexes => array_agg((job ->> 'index')::integer))
        FROM (
            SELECT * FROM unnest(v_ids) WITH ORDINALITY AS child (child_id, position),
                jsonb_array_elements(v_first_move -> 'jobs') WITH ORDINALITY AS first_job (job, number)
            ORDER BY position, number
        ) AS in_order;
    END IF;
    RETURN NULL;
END $$;

-- Asks the nearest unfinished runs below `run` to cancel themselves and their descendants, and returns them.
-- Each passes the request on in its own move, so it also reaches children that are being started just now.
-- It also cancels the plain jobs that belong to `run`, and to the ended runs on the way down.
CREATE FUNCTION queuety.cancel_descendants(run bigint)
RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    v_asked bigint[];
    v_jobs bigint[];
BEGIN
    -- OFFSET 0 keeps the subquery from becoming a join, so each level is an index lookup by parent.
    WITH RECURSIVE below AS (
        SELECT run AS id, true AS has_ended
        UNION ALL
        SELECT child.* FROM below, LATERAL (
            SELECT id, finished_at IS NOT NULL FROM queuety.runs WHERE parent_id = below.id OFFSET 0
        ) AS child WHERE below.has_ended
    ), asked AS (
        INSERT INTO queuety.inbox (run_id, kind) SELECT id, 'cancel_tree' FROM below WHERE NOT has_ended RETURNING run_id
    )
    SELECT (SELECT array_agg(run_id) FROM asked),
        -- The jobs are read in the same snapshot as the runs, so whatever a job has started is seen, or else the job is.
        -- What a cancelled run's compensations dispatch is part of that cancel, and is spared as they are.
        ARRAY(
            SELECT j.id FROM below, LATERAL (SELECT id, is_cleanup FROM queuety.jobs WHERE parent_run_id = below.id OFFSET 0) AS j
            WHERE below.has_ended AND (j.is_cleanup IS NULL
                OR (SELECT status FROM queuety.runs WHERE id = below.id) NOT IN ('compensating', 'cancelled'))
        ) || ARRAY(
            -- Appending '' hides `status` from the planner, which might otherwise read all processing jobs by their index.
            SELECT id FROM queuety.jobs WHERE run_id = run AND status || '' = 'processing' AND role <> 'undo')
    INTO v_asked, v_jobs;

    -- A handler can dispatch until it has stopped, so the run asks itself to do this again until none is left.
    IF v_jobs <> '{}' THEN
        PERFORM queuety.cancel_jobs(v_jobs, format('run %s was cancelled with its descendants', run));
        INSERT INTO queuety.inbox (run_id, kind) VALUES (run, 'cancel_tree');
    END IF;
    RETURN v_asked;
END $$;

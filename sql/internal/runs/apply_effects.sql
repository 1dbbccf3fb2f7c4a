-- Applies what moves do beyond their own runs' rows. Each effect names its move, and is left out if
-- `ids` has 0 for that. Returns the runs that now have something to see to, and the jobs added.
CREATE FUNCTION queuety.apply_effects(
    moves jsonb, ids bigint[], at timestamptz, in_exchange boolean, OUT woken bigint[], OUT added bigint[]
) LANGUAGE plpgsql AS $$
DECLARE
    v_ended bigint[];
BEGIN
    IF moves ? 'outcomes' THEN
        PERFORM queuety.settle_jobs(moves -> 'outcomes', ids);
    END IF;
    IF moves ? 'entries' THEN
        INSERT INTO queuety.history
        SELECT ids[(e ->> 0)::integer], at, (e ->> 1)::integer, (e ->> 2)::integer, e ->> 3, e ->> 4, e ->> 5,
            e ->> 6, e ->> 7, e ->> 8, e ->> 9
        FROM jsonb_array_elements(moves -> 'entries') AS e WHERE ids[(e ->> 0)::integer] <> 0;
    END IF;
    IF moves ? 'rare' THEN
        woken := queuety.apply_rare_effects(moves -> 'rare', ids, at);
    END IF;
    IF moves ? 'jobs' THEN
        added := queuety.add_jobs(moves -> 'specs', moves -> 'jobs', ids);
        IF added IS NOT NULL AND NOT in_exchange THEN
            PERFORM queuety.notify_workers('j', added[1]::text);
        END IF;
    END IF;

    IF moves ? 'ended' THEN
        v_ended := ARRAY(SELECT ids[k::integer] FROM jsonb_array_elements(moves -> 'ended') AS k WHERE ids[k::integer] <> 0);
        IF v_ended <> '{}' THEN
            IF EXISTS (SELECT FROM queuety.waits WHERE run_id BETWEEN v_ended[1] AND v_ended[cardinality(v_ended)]) THEN
                woken := woken || queuety.tell_waiters(v_ended);
            END IF;
            IF queuety.may_have_waiters(in_exchange) THEN
                PERFORM queuety.notify_waiters('runs', v_ended[1], v_ended[cardinality(v_ended)]);
            END IF;
            -- A caller's older snapshot may hide a waiter, so a worker tells them again.
            IF current_setting('transaction_isolation') <> 'read committed' THEN
                INSERT INTO queuety.inbox (run_id, kind) SELECT unnest(v_ended), 'nudge';
            END IF;
        END IF;
    END IF;
    IF moves ? 'due_in' THEN
        PERFORM queuety.notify_due((moves -> 'due_in')::double precision);
    END IF;
    IF woken <> '{}' AND NOT in_exchange THEN
        PERFORM queuety.notify_due(0);
    END IF;
END $$;

-- The effects that most moves lack, in the order in which they were decided.
CREATE FUNCTION queuety.apply_rare_effects(effects jsonb, ids bigint[], at timestamptz)
RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    e jsonb;
    v_run bigint;
    v_ids bigint[];
    v_woken bigint[] := '{}';
    v_inherited text;
    v_parent record;
BEGIN
    FOR e IN SELECT jsonb_array_elements(effects) LOOP
        v_run := ids[(e ->> 'move')::integer];
        CONTINUE WHEN v_run = 0;
        v_ids := translate(e ->> 'ids', '[]', '{}');
        CASE e ->> 'type'
        WHEN 'ReadInbox' THEN
            DELETE FROM queuety.inbox WHERE run_id = v_run AND id = ANY (v_ids);
            IF (e -> 'has_more')::boolean THEN
                v_woken := v_woken || v_run;
            END IF;
        WHEN 'CancelJobs' THEN
            PERFORM queuety.cancel_jobs(ARRAY(SELECT id FROM queuety.jobs WHERE run_id = v_run), e ->> 'reason');
        WHEN 'StoreSignal' THEN
            INSERT INTO queuety.signals VALUES (
                v_run, (e -> 'number')::integer, (e -> 'is_consumed')::boolean, at, e ->> 'name', e ->> 'payload', e ->> 'key');
        WHEN 'ConsumeSignals' THEN
            UPDATE queuety.signals SET is_consumed = true WHERE run_id = v_run AND number = ANY (v_ids::integer[]);
        WHEN 'PlantTree' THEN
            INSERT INTO queuety.trees
            SELECT t.id, v_run, coalesce(r.root_id, v_run), t.max_tree_cost_units, t.max_tree_spend, t.max_tree_workflows,
                t.cost_units, t.held_units, t.workflows
            FROM jsonb_populate_record(NULL::queuety.trees, e -> 'tree') AS t, queuety.runs AS r WHERE r.id = v_run;
            INSERT INTO queuety.meters
            VALUES ((e -> 'tree' -> 'id')::bigint, coalesce((SELECT spend FROM queuety.meters WHERE id = v_run), 0));
        WHEN 'LimitTree' THEN
            UPDATE queuety.trees AS t SET (max_tree_cost_units, max_tree_spend, max_tree_workflows) = (
                SELECT n.max_tree_cost_units, n.max_tree_spend, n.max_tree_workflows FROM jsonb_populate_record(t, e -> 'limits') AS n)
            WHERE id = v_ids[1];
        WHEN 'StartChildren', 'StartedChildren' THEN
            -- What they all inherit is sent once. One that has not made its first move is due.
            v_inherited := e ->> 'inherited';
            SELECT root_id, trees, tags, trace INTO v_parent FROM queuety.runs WHERE id = v_run;
            INSERT INTO queuety.runs (id, created_at, updated_at, definition, status, step_name, progress, initial_state,
                wake_at, parent_id, root_id, trees, tags, trace)
            SELECT child_id, at, at, child.definition, coalesce(child.status, 'running'), child.step_name, child.progress,
                v_inherited || own, CASE WHEN child.status IS NULL THEN at END, v_run,
                coalesce(v_parent.root_id, v_run), v_parent.trees, v_parent.tags, v_parent.trace
            FROM jsonb_to_record(e) AS child (definition text, progress text, status text, step_name text),
                ROWS FROM (unnest(v_ids), jsonb_array_elements_text(e -> 'own')) AS given (child_id, own);
            IF NOT e ? 'status' THEN
                v_woken := v_woken || v_ids[:500];
            ELSIF e -> 'jobs' <> '[]' THEN
                PERFORM queuety.notify_workers('j', (queuety.add_jobs(e -> 'specs', (
                    SELECT jsonb_agg(jsonb_build_array(spec, job -> 0, k, job -> 1, job -> 2) ORDER BY k, spec)
                    FROM jsonb_array_elements(e -> 'jobs') WITH ORDINALITY AS first (job, spec),
                        generate_series(1, cardinality(v_ids)) AS k
                ), v_ids))[1]::text);
            END IF;
        WHEN 'AwaitRuns' THEN
            -- Runs made in this transaction can't have ended unseen.
            INSERT INTO queuety.waits SELECT v_run, unnest(v_ids), (e -> 'epoch')::integer,
                CASE WHEN (e -> 'are_new')::boolean THEN 'armed' ELSE 'new' END;
        WHEN 'StopWaiting' THEN
            DELETE FROM queuety.waits WHERE waiter_id = v_run;
        WHEN 'CancelChild' THEN
            INSERT INTO queuety.inbox (run_id, kind) SELECT id, 'cancel' FROM queuety.runs WHERE id = v_ids[1];
            v_woken := v_woken || v_ids;
        WHEN 'CancelDescendants' THEN
            -- A handler can dispatch runs until it has stopped, so the sweep is repeated until then.
            INSERT INTO queuety.inbox (run_id, kind) SELECT v_run, 'cancel_tree' WHERE EXISTS (
                SELECT FROM queuety.jobs WHERE run_id = v_run AND status || '' = 'processing' AND role <> 'undo');
            -- It passes through runs that have ended. Each unfinished one passes it on in its own move,
            -- and so also to children that it is starting just now.
            WITH RECURSIVE below AS (
                SELECT v_run AS id, true AS passes
                UNION ALL
                SELECT child.* FROM below, LATERAL (
                    SELECT id, finished_at IS NOT NULL FROM queuety.runs WHERE parent_id = below.id OFFSET 0
                ) AS child WHERE below.passes
            ), posted AS (
                INSERT INTO queuety.inbox (run_id, kind) SELECT id, 'cancel_tree' FROM below WHERE NOT passes RETURNING run_id
            )
            SELECT v_woken || array_agg(run_id) INTO v_woken FROM posted;
        END CASE;
    END LOOP;
    RETURN v_woken;
END $$;

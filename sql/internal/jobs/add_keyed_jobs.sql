-- Each account has keys of its own, so that one tenant's dispatch never merges into another's job. The name is hashed
-- to keep the key short enough for its index.
CREATE FUNCTION queuety.key_for_account(key text, account text)
RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT key || coalesce(E'\x01' || hashtextextended(account COLLATE "C", 0)::text, '')
$$;

-- Like add_jobs, but a job whose unique key a waiting or running job holds is not added: it gets that job's id.
-- A debounced job holds its key only until it starts, and takes over the arguments of each later dispatch.
--
-- A key that an open transaction has written makes this wait. If `may_wait` is false, that soon raises an error
-- instead, so that one caller can't hold up a statement that many share.
CREATE FUNCTION queuety.add_keyed_jobs(
    specs jsonb, payloads text[], spec_numbers integer[], unique_keys text[], order_keys text[], may_wait boolean DEFAULT true
) RETURNS bigint[] LANGUAGE plpgsql
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off
SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    v_ids_are_safe boolean := queuety.make_ids_safe();
    v_spec jsonb;
    v_handlers text[];
    v_is_debounced boolean[];
    v_account text;
    v_plan record;
    v_ids bigint[];
BEGIN
    IF NOT may_wait THEN
        PERFORM set_config('lock_timeout', '10ms', true);
    END IF;
    FOR n IN 1 .. jsonb_array_length(specs) LOOP
        v_spec := specs -> (n - 1);
        v_handlers[n] := v_spec ->> 'handler';
        v_is_debounced[n] := v_spec ? 'is_debounced';
    END LOOP;
    IF specs @? '$[*].account' THEN
        FOR k IN 1 .. cardinality(payloads) LOOP
            v_account := specs -> (spec_numbers[k] - 1) ->> 'account';
            unique_keys[k] := queuety.key_for_account(unique_keys[k], v_account);
            CONTINUE WHEN NOT v_is_debounced[spec_numbers[k]];
            order_keys[k] := queuety.key_for_account(order_keys[k], v_account);
        END LOOP;
    END IF;
    FOR attempt IN 1 .. 100 LOOP
        -- Ids are drawn in the order given. Of several jobs with one key, the first gives the id. It gives the
        -- arguments too, unless they are debounced: then the last does. Keys are written in their own order,
        -- so that two such statements can't deadlock.
        WITH given AS MATERIALIZED (
            SELECT k, v_handlers[spec_numbers[k]] COLLATE "C" AS handler, unique_keys[k] COLLATE "C" AS key,
                v_is_debounced[spec_numbers[k]] AS is_debounced, nextval('queuety.job_ids') AS own_id
            FROM generate_subscripts(payloads, 1) AS k
        ), matched AS MATERIALIZED (
            SELECT k, is_debounced, CASE WHEN key IS NULL THEN own_id ELSE min(own_id) OVER same_key END AS new_id,
                key IS NULL OR k = CASE WHEN is_debounced THEN max(k) OVER same_key ELSE min(k) OVER same_key END AS is_chosen,
                (SELECT id FROM queuety.jobs AS j
                    WHERE j.handler = given.handler AND j.unique_key = key AND j.stop_reason IS NULL
                        AND (j.is_debounced IS NULL OR j.started_at IS NULL)) AS old_id
            FROM given WINDOW same_key AS (PARTITION BY handler, key) ORDER BY handler, key
        )
        SELECT array_agg(coalesce(old_id, new_id) ORDER BY k) AS all_ids,
            array_agg(new_id) FILTER (WHERE is_new) AS new_ids,
            array_agg(payloads[k]) FILTER (WHERE is_new) AS new_payloads,
            array_agg(spec_numbers[k]) FILTER (WHERE is_new) AS new_spec_numbers,
            array_agg(unique_keys[k]) FILTER (WHERE is_new) AS new_unique_keys,
            array_agg(order_keys[k]) FILTER (WHERE is_new) AS new_order_keys,
            array_agg(k) FILTER (WHERE is_chosen AND is_debounced AND NOT is_new) AS renewals
        INTO v_plan FROM matched, LATERAL (SELECT is_chosen AND old_id IS NULL AS is_new) AS kind;
        EXIT WHEN v_plan.new_ids IS NULL AND v_plan.renewals IS NULL;
        BEGIN
            IF v_plan.renewals IS NOT NULL THEN
                PERFORM queuety.renew_debounced(v_plan.renewals, v_plan.all_ids, specs, payloads, spec_numbers);
            END IF;
            IF v_plan.new_ids IS NOT NULL THEN
                v_ids := queuety.add_jobs(specs, v_plan.new_payloads, v_plan.new_spec_numbers, ids => v_plan.new_ids,
                    unique_keys => v_plan.new_unique_keys, order_keys => v_plan.new_order_keys);
            END IF;
            EXIT;
        EXCEPTION WHEN unique_violation OR no_data_found THEN
            -- Under an older snapshot than the winner's, no further look would find it.
            IF current_setting('transaction_isolation') <> 'read committed' OR attempt = 100 THEN
                RAISE serialization_failure USING MESSAGE = 'a concurrent transaction dispatched a job with this key';
            END IF;
        END;
    END LOOP;
    RETURN v_plan.all_ids;
END $$;

-- Gives waiting debounced jobs the arguments and options of later dispatches, and starts their quiet time again.
-- `renewals` has positions in the other arrays. It raises no_data_found if the status of one of the jobs has changed meanwhile.
CREATE FUNCTION queuety.renew_debounced(renewals integer[], ids bigint[], specs jsonb, payloads text[], spec_numbers integer[])
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_now timestamptz := queuety.now();
    v_specs queuety.job_spec[] := ARRAY(SELECT s FROM jsonb_populate_recordset(NULL::queuety.job_spec, specs) AS s);
    v_renewed record;
BEGIN
    WITH renewed AS (
        UPDATE queuety.jobs AS j SET
            status = CASE WHEN (s).is_unfilled THEN 'unfilled' WHEN j.status IN ('unfilled', 'in_line') THEN 'in_line'
                -- Past its max_wait it keeps its place, or steady dispatches would keep it behind any backlog for good.
                WHEN j.status = 'pending' AND created_at + (s).max_wait * interval '1 second' <= v_now THEN 'pending'
                ELSE 'scheduled' END,
            run_at = least(v_now + (s).delay * interval '1 second', created_at + (s).max_wait * interval '1 second'),
            payload = payloads[k], queue = (s).queue, priority = (s).priority, max_attempts = (s).max_attempts,
            timeout = (s).timeout, backoff = (s).backoff, cost_units = (s).cost_units, rate_units = (s).rate_units,
            concurrency_group = (s).concurrency_group, concurrency_limit = (s).concurrency_limit,
            uses_groups = (s).uses_groups, uses_units = (s).uses_units, trace = (s).trace, account = (s).account,
            tags = (s).tags::jsonb, parent_run_id = (s).parent_run_id, is_cleanup = (s).is_cleanup, batch_key = queuety.batch_key(s)
        -- OFFSET 0 keeps the subquery apart, so that a job's spec is looked up once, and not once for each column.
        FROM (
            SELECT k, v_specs[spec_numbers[k]] AS s, old.* FROM unnest(renewals) AS k, LATERAL (
                SELECT id, status AS old_status, run_at AS old_run_at FROM queuety.jobs WHERE id = ids[k]
            ) AS old OFFSET 0
        ) AS given
        -- Appending '' hides the status from the planner, so that it reads the rows by id.
        WHERE j.id = given.id AND started_at IS NULL AND j.status || '' = old_status
        -- A job that is only put off is no news to the workers.
        RETURNING status, run_at, order_key, status <> old_status OR status = 'unfilled' OR run_at < old_run_at AS is_news
    )
    SELECT count(*), min(CASE WHEN status = 'unfilled' THEN v_now ELSE run_at END) FILTER (WHERE is_news) AS soonest,
        array_agg(order_key) FILTER (WHERE status = 'in_line' AND is_news) AS order_keys
    INTO v_renewed FROM renewed;
    IF v_renewed.count < cardinality(renewals) THEN
        RAISE no_data_found;
    END IF;
    IF v_renewed.soonest IS NOT NULL THEN
        PERFORM queuety.notify_due(extract(epoch FROM v_renewed.soonest - v_now)), queuety.note_keys(v_renewed.order_keys);
    END IF;
END $$;

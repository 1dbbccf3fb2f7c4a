-- What each job of a lane takes of one limited scope. It takes its own cost_units and rate_units if `is_own`, and
-- entry `use_number` of its uses_units if that is given. A handler's rate takes neither: it counts starts.
CREATE TYPE queuety.demand AS (scope_number integer, is_own boolean, use_number integer);

-- What admission must know of a lane.
CREATE TYPE queuety.lane_rules AS (
    priority smallint,
    is_known boolean,               -- whether the worker has its handler
    handler_number integer,         -- among the handlers of the worker's room
    is_suspect boolean,
    skips_reservations boolean,
    demands queuety.demand[],       -- in the order in which the scopes are asked; NULL if none of them is limited
    is_paused boolean,
    concurrency_limit integer,
    group_number integer,           -- the scope whose jobs that limit counts
    most_jobs integer               -- how many to look at: one more than is likely to fit, so that it gets a reservation
);

CREATE FUNCTION queuety.cost_of(demand queuety.demand, job queuety.candidate)
RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN demand.is_own THEN job.cost_units ELSE 0 END + coalesce(job.uses_units[demand.use_number], 0)
$$;

CREATE FUNCTION queuety.rate_of(demand queuety.demand, job queuety.candidate)
RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN demand.is_own THEN job.rate_units WHEN demand.use_number IS NULL THEN 1 ELSE 0 END
        + coalesce(job.uses_units[demand.use_number], 0)
$$;

-- The scopes of these lanes that have a budget, a rate or a pause, or whose jobs a concurrency limit counts.
-- NULL if there are none.
CREATE FUNCTION queuety.find_limited_scopes(lanes queuety.lane[])
RETURNS queuety.scope[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_lane queuety.lane;
    v_group text;
    v_keys text[];
    v_counted text[];
    v_scope queuety.scope;
    v_limited queuety.scope[];
BEGIN
    FOREACH v_lane IN ARRAY lanes LOOP
        IF v_lane.concurrency_limit IS NOT NULL THEN
            v_counted := v_counted || ('group:' || v_lane.concurrency_group);
        END IF;
        -- With the handler's scope locked, two claims can't split a batch between them.
        IF v_lane.batch_key IS NOT NULL THEN
            v_counted := v_counted || ('handler:' || v_lane.handler);
        END IF;
    END LOOP;
    IF v_counted IS NULL THEN
        PERFORM FROM queuety.limits LIMIT 1;
        IF NOT FOUND THEN
            RETURN NULL;
        END IF;
    END IF;

    FOREACH v_lane IN ARRAY lanes LOOP
        v_keys := v_keys || ('handler:' || v_lane.handler);
        -- A permit's queue only says which process takes it. No pattern's limit or pause applies to that.
        IF v_lane.handler <> '(permit)' THEN
            v_keys := v_keys || ('queue:' || v_lane.queue);
        END IF;
        FOREACH v_group IN ARRAY v_lane.concurrency_group || v_lane.uses_groups LOOP
            v_keys := v_keys || ('group:' || v_group);
        END LOOP;
    END LOOP;
    v_keys := array_remove(v_keys, NULL);
    IF cardinality(lanes) > 1 OR v_lane.concurrency_group = ANY (v_lane.uses_groups) THEN
        v_keys := ARRAY(SELECT DISTINCT unnest(v_keys));
    END IF;
    FOREACH v_scope IN ARRAY queuety.find_limits(v_keys, queuety.now()) LOOP
        v_scope.counts_jobs := coalesce(v_scope.key = ANY (v_counted), false);
        CONTINUE WHEN v_scope.budget IS NULL AND v_scope.rates IS NULL AND v_scope.paused_until IS NULL
            AND NOT v_scope.counts_jobs;
        v_limited := v_limited || v_scope;
    END LOOP;
    RETURN v_limited;
END $$;

-- The rules of each lane, given its limited scopes and their use, and the worker's sorted handlers.
--
-- The narrowest scopes are asked first, because a job reserves units only in the first scope that refuses it. So a
-- full tenant reserves nothing of a provider. Groups that a pattern limits count as the narrowest. Then come the
-- other groups in the order given, the handler, and the queue.
CREATE FUNCTION queuety.find_rules(lanes queuety.lane[], scopes queuety.scope[], handlers text[], handlers_in_room text[] DEFAULT NULL)
RETURNS queuety.lane_rules[] LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    v_numbers jsonb := CASE WHEN scopes IS NOT NULL THEN queuety.number_scopes(scopes) END;
    v_lane queuety.lane;
    v_rules queuety.lane_rules;
    v_all queuety.lane_rules[];
    v_groups text[];
    v_number integer;
    v_scope queuety.scope;
    v_demand queuety.demand;
    v_wider queuety.demand[];
BEGIN
    FOREACH v_lane IN ARRAY lanes LOOP
        -- width_bucket is a binary search.
        v_rules := ROW(
            v_lane.priority, handlers[width_bucket(v_lane.handler, handlers)] IS NOT DISTINCT FROM v_lane.handler,
            array_position(handlers_in_room, v_lane.handler), v_lane.is_suspect, v_lane.skips_reservations, NULL, false,
            v_lane.concurrency_limit, NULL, NULL);
        IF scopes IS NOT NULL THEN
            v_wider := NULL;
            -- The first entry is always the concurrency group, and is NULL if the lane has none.
            v_groups := v_lane.concurrency_group || array_remove(v_lane.uses_groups, v_lane.concurrency_group);
            FOR k IN 1 .. cardinality(v_groups) + 2 LOOP
                v_number := v_numbers ->> CASE WHEN k <= cardinality(v_groups) THEN 'group:' || v_groups[k]
                    WHEN k = cardinality(v_groups) + 1 THEN 'handler:' || v_lane.handler ELSE 'queue:' || v_lane.queue END;
                CONTINUE WHEN v_number IS NULL;
                v_scope := scopes[v_number];
                v_demand := ROW(v_number, k = 1 OR k = cardinality(v_groups) + 2, array_position(v_lane.uses_groups, v_groups[k]));
                IF v_scope.has_pattern AND k <= cardinality(v_groups) THEN
                    v_rules.demands := v_rules.demands || v_demand;
                ELSE
                    v_wider := v_wider || v_demand;
                END IF;
                IF k = 1 THEN
                    v_rules.group_number := v_number;
                    v_rules.most_jobs := 1 + greatest(0, least(1000, v_lane.concurrency_limit - v_scope.active_jobs));
                END IF;
                v_rules.is_paused := v_rules.is_paused OR v_scope.paused_until IS NOT NULL;
                v_rules.most_jobs := CASE WHEN v_rules.is_paused THEN 1
                    ELSE least(v_rules.most_jobs, 1 + least(1000, v_scope.free_units, v_scope.free_rate)) END;
            END LOOP;
            v_rules.demands := v_rules.demands || v_wider;
        END IF;
        v_all := v_all || v_rules;
    END LOOP;
    RETURN v_all;
END $$;

-- Groups take turns. A turn is what one group gets in one round of a claim, in one queue and at one priority.
CREATE TYPE queuety.turn AS (
    first_lane integer, last_lane integer,  -- the group's lanes, by their numbers in the claim
    wanted integer,                         -- how many of its oldest jobs to look at
    last_place bigint,                      -- if given, none of those can have a later place
    position integer, stride integer        -- its first job's rank in its queue, and the step to each further one
);

-- Sorts lanes into the order in which they are served: by queue, then by priority, then by group. Queues and groups
-- that are not in `recently_served` come first, as they were found. Then come those that were served longest ago.
CREATE FUNCTION queuety.sort_lanes(lanes queuety.lane[], recently_served text[], is_in_order boolean)
RETURNS queuety.lane[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT lane FROM (SELECT unnest(lanes) AS lane, generate_subscripts(lanes, 1) AS number) AS numbered
        ORDER BY CASE WHEN NOT is_in_order THEN array_position(recently_served, (lane).queue) END NULLS FIRST,
            min(number) OVER (PARTITION BY (lane).queue), (lane).priority,
            array_position(recently_served, queuety.group_key(lane)) NULLS FIRST, number);
END $$;

-- The turns of the next round, or NULL if no lane is open. Of each queue, only the highest priority that has an open
-- lane takes part. If the queues are served in order, only the first such queue does.
CREATE FUNCTION queuety.plan_round(
    lanes queuety.lane[], rules queuety.lane_rules[], is_open boolean[], room integer, is_in_order boolean,
    is_first_round boolean
) RETURNS queuety.turn[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_lane queuety.lane;
    v_queue text;
    v_priority smallint;
    v_group_prefix text;
    v_queue_count integer := 0;
    v_turns_in_queue integer[];
    -- These arrays have an entry for each turn.
    t integer := 0;
    v_first_lanes integer[];
    v_last_lanes integer[];
    v_most_jobs integer[];
    v_queue_numbers integer[];
    v_positions integer[];
    v_stride integer;
    v_wanted integer;
    v_last_place bigint;
    v_turns queuety.turn[];
BEGIN
    FOR k IN 1 .. cardinality(lanes) LOOP
        CONTINUE WHEN NOT is_open[k];
        IF t = 0 OR NOT starts_with((lanes[k]).key, v_group_prefix) THEN
            v_lane := lanes[k];
            IF t = 0 OR v_lane.queue <> v_queue THEN
                EXIT WHEN is_in_order AND t > 0;
                v_queue := v_lane.queue;
                v_priority := v_lane.priority;
                v_queue_count := v_queue_count + 1;
                v_turns_in_queue[v_queue_count] := 0;
            END IF;
            CONTINUE WHEN v_lane.priority <> v_priority;
            t := t + 1;
            v_group_prefix := queuety.group_key(v_lane) || E'\x01';
            v_turns_in_queue[v_queue_count] := v_turns_in_queue[v_queue_count] + 1;
            v_first_lanes[t] := k;
            v_queue_numbers[t] := v_queue_count;
            v_positions[t] := v_turns_in_queue[v_queue_count];
        END IF;
        v_last_lanes[t] := k;
        v_most_jobs[t] := greatest(v_most_jobs[t], least(room, (rules[k]).most_jobs));
    END LOOP;

    FOR k IN 1 .. t LOOP
        v_stride := v_turns_in_queue[v_queue_numbers[k]];
        v_wanted := least(v_most_jobs[k], 1 + (room - 1) / (v_queue_count * v_stride));
        v_last_place := NULL;
        -- A group's n oldest jobs are no newer than the nth oldest of its lanes' heads. With that bound, lanes whose
        -- heads are newer read nothing. Working it out pays only if the group has more than about 8 lanes.
        IF is_first_round AND v_last_lanes[k] - v_first_lanes[k] + 1 >= greatest(v_wanted, 9) THEN
            SELECT (lanes[n]).head INTO v_last_place FROM generate_series(v_first_lanes[k], v_last_lanes[k]) AS n
            WHERE is_open[n] ORDER BY 1 OFFSET v_wanted - 1 LIMIT 1;
        END IF;
        v_turns[k] := ROW(v_first_lanes[k], v_last_lanes[k], v_wanted, v_last_place, v_positions[k], v_stride)::queuety.turn;
    END LOOP;
    RETURN v_turns;
END $$;

-- The jobs that a round offers if the claim has only one lane, and so no turns. It is the same as plan_round and
-- list_candidates would give, in a third of the time.
CREATE FUNCTION queuety.list_oldest(
    lane_key text, next_place bigint, wanted integer, OUT is_open boolean[], OUT candidates queuety.candidate[]
) LANGUAGE plpgsql STABLE AS $$
BEGIN
    candidates := nullif(ARRAY(
        SELECT ROW(1, id, tid, place, cost_units, rate_units, uses_units, bytes)::queuety.candidate
        FROM queuety.pending_jobs WHERE lane = lane_key AND place >= next_place ORDER BY place LIMIT wanted), '{}');
    is_open := ARRAY[cardinality(candidates) IS NOT DISTINCT FROM wanted];
END $$;

-- The jobs that a round offers for admission: the oldest of each turn's open lanes, from `next_places` on. They are
-- dealt out like cards, one from each queue at a time, and within a queue one from each group.
--
-- Given `only_places`, which are sorted, it passes over all other jobs.
-- `is_open` comes back false for the lanes that have no jobs beyond these.
CREATE FUNCTION queuety.list_candidates(
    turns queuety.turn[], lanes queuety.lane[], next_places bigint[], only_places bigint[], INOUT is_open boolean[],
    OUT candidates queuety.candidate[]
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_full_turns integer[];
    v_turn queuety.turn;
BEGIN
    SELECT
        array_agg(
            ROW(lane_number, id, tid, place, cost_units, rate_units, uses_units, bytes)::queuety.candidate
            ORDER BY t.position + (rank - 1) * t.stride, t.first_lane),
        array_agg(t.first_lane) FILTER (WHERE rank = t.wanted)
    INTO candidates, v_full_turns
    FROM unnest(turns) AS t, LATERAL (
        SELECT *, row_number() OVER () AS rank FROM (
            SELECT lane_number, j.* FROM generate_series(t.first_lane, t.last_lane) AS lane_number, LATERAL (
                SELECT id, tid, place, cost_units, rate_units, uses_units, bytes
                FROM queuety.pending_jobs
                WHERE lane = (lanes[lane_number]).key AND place >= next_places[lane_number]
                    AND place <= least(t.last_place, only_places[cardinality(only_places)], 9223372036854775807)
                    AND (only_places IS NULL OR place = only_places[width_bucket(place, only_places)])
                ORDER BY place LIMIT t.wanted
            ) AS j
            WHERE is_open[lane_number] ORDER BY place LIMIT t.wanted
        ) AS oldest
    ) AS ranked;

    FOREACH v_turn IN ARRAY turns LOOP
        CONTINUE WHEN v_turn.first_lane = ANY (v_full_turns) OR v_turn.last_place IS NOT NULL;
        FOR k IN v_turn.first_lane .. v_turn.last_lane LOOP
            is_open[k] := false;
        END LOOP;
    END LOOP;
END $$;

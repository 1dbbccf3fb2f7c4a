-- One group's lanes in one band, in the course of a claim.
CREATE TYPE queuety.turn AS (
    first_lane integer, last_lane integer, queue_scope integer, group_scope integer, priority smallint,
    concurrency_limit integer,  -- the lowest of its lanes'
    goes_whole boolean,         -- its jobs need not be weighed one by one
    is_open boolean,            -- it may have more jobs that can start
    is_served boolean,
    next_place bigint
);

-- Groups take turns. A turn is one group's lanes in one band.

-- Sorts the lanes that a worker can run into turns. `keys` names every scope that they touch, and the
-- turns and `handler_scopes` (one for each lane) point into it. `locks` has the groups with a
-- concurrency limit.
CREATE FUNCTION queuety.plan_turns(
    seen queuety.lane[], handlers text[], caps integer[], needs bigint[],
    OUT lanes queuety.lane[], OUT handler_scopes integer[], OUT turns queuety.turn[], OUT keys text[], OUT locks text[]
) LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    v_lane queuety.lane;
    v_turn queuety.turn;
    v_lane_count integer := 0;
    v_turn_count integer := 0;
    v_group_end text;
    v_group_key text;
    v_handler integer;
BEGIN
    keys := '{}';
    turns := '{}';
    FOREACH v_lane IN ARRAY seen LOOP
        v_handler := array_position(handlers, v_lane.handler);
        CONTINUE WHEN v_handler IS NULL;
        v_lane_count := v_lane_count + 1;
        lanes[v_lane_count] := v_lane;
        IF 'handler:' || v_lane.handler <> ALL (keys) THEN
            keys := keys || ('handler:' || v_lane.handler);
        END IF;
        handler_scopes[v_lane_count] := array_position(keys, 'handler:' || v_lane.handler);

        IF queuety.group_end(v_lane) IS DISTINCT FROM v_group_end THEN
            v_group_end := queuety.group_end(v_lane);
            v_turn_count := v_turn_count + 1;
            IF 'queue:' || v_lane.queue <> ALL (keys) THEN
                keys := keys || ('queue:' || v_lane.queue);
            END IF;
            -- Jobs with no group share the scope '', which no limit matches.
            v_group_key := coalesce('group:' || v_lane.concurrency_group, '');
            IF v_group_key <> ALL (keys) THEN
                keys := keys || v_group_key;
            END IF;
            v_turn := ROW(v_lane_count, NULL, array_position(keys, 'queue:' || v_lane.queue),
                array_position(keys, v_group_key), v_lane.priority, NULL, true, true, false, 0);
        END IF;

        v_turn.last_lane := v_lane_count;
        IF v_lane.is_suspect OR coalesce(caps[v_handler], needs[v_handler]) IS NOT NULL THEN
            v_turn.goes_whole := false;
        END IF;
        IF v_lane.concurrency_limit IS NOT NULL THEN
            v_turn.concurrency_limit := least(v_turn.concurrency_limit, v_lane.concurrency_limit);
            locks := locks || v_group_key;
        END IF;
        turns[v_turn_count] := v_turn;
    END LOOP;
END $$;

-- The turns of one round: those of the best open band of each queue, or only of the first open queue if
-- the queues are served in order. `peers` counts them, by their queue's scope.
CREATE FUNCTION queuety.next_round(
    turns queuety.turn[], is_in_order boolean, OUT members integer[], OUT peers integer[], OUT queue_count integer
) LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    v_turn queuety.turn;
    v_queue integer := 0;
    v_priority smallint;
BEGIN
    queue_count := 0;
    FOR k IN 1 .. cardinality(turns) LOOP
        v_turn := turns[k];
        CONTINUE WHEN NOT v_turn.is_open;
        IF v_turn.queue_scope <> v_queue THEN
            EXIT WHEN is_in_order AND queue_count > 0;
            v_queue := v_turn.queue_scope;
            v_priority := v_turn.priority;
            queue_count := queue_count + 1;
        END IF;
        CONTINUE WHEN v_turn.priority <> v_priority;
        members := members || k;
        peers[v_queue] := coalesce(peers[v_queue], 0) + 1;
    END LOOP;
END $$;

-- The next claim starts after the last group and queue that were served. Where the walk was cut short
-- and all that it found is done with, the next one goes on from there: `served` then says whose turn it
-- is should that lap be in vain, and `unseen` which bands are worth going on with.
CREATE FUNCTION queuety.move_cursors(
    seen queuety.lane[], cut text[], lanes queuety.lane[], turns queuety.turn[], full_queues text[],
    is_in_order boolean, has_room boolean, OUT cursors jsonb, OUT served jsonb, OUT unseen text[]
) LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    v_turn queuety.turn;
    v_lane queuety.lane;
    v_open_bands text[] := '{}';
    v_last_queue text;
    v_queues_alternate boolean := NOT is_in_order
        AND ((turns[1]).queue_scope <> (turns[cardinality(turns)]).queue_scope OR '' = ANY (cut));
BEGIN
    cursors := '{}';
    IF cardinality(turns) <= 1 AND cut IS NULL THEN
        RETURN;
    END IF;
    FOREACH v_turn IN ARRAY turns LOOP
        v_lane := lanes[v_turn.first_lane];
        IF v_turn.is_open AND cut IS NOT NULL THEN
            v_open_bands := v_open_bands || queuety.band(v_lane);
        END IF;
        CONTINUE WHEN NOT v_turn.is_served;
        cursors := cursors || jsonb_build_object(queuety.band(v_lane), queuety.group_end(v_lane));
        IF v_queues_alternate THEN
            v_last_queue := v_lane.queue;
        END IF;
    END LOOP;

    IF cut IS NOT NULL THEN
        served := jsonb_strip_nulls(cursors || jsonb_build_object('', v_last_queue || E'\x02'));
        FOREACH v_lane IN ARRAY seen LOOP
            IF v_lane.queue = ANY (full_queues) THEN
                cut := array_remove(cut, queuety.band(v_lane));
            ELSIF queuety.band(v_lane) = ANY (cut) AND (has_room OR queuety.band(v_lane) <> ALL (v_open_bands)) THEN
                cursors := cursors || jsonb_build_object(queuety.band(v_lane), queuety.group_end(v_lane));
            END IF;
        END LOOP;
        IF has_room THEN
            unseen := cut;
            IF '' = ANY (cut) THEN
                v_last_queue := v_lane.queue;
            END IF;
        END IF;
    END IF;
    IF v_last_queue IS NOT NULL THEN
        cursors := cursors || jsonb_build_object('', v_last_queue || E'\x02');
    END IF;
END $$;

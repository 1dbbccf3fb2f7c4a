CREATE TYPE queuety.lane AS (
    key text COLLATE "C", head bigint, queue text COLLATE "C", priority smallint,
    concurrency_group text COLLATE "C", handler text COLLATE "C", concurrency_limit integer,
    is_suspect boolean
);

-- In a lane's key, \x01 ends the queue and the group, so a prefix and \x02 is just past all of one.

-- The lanes between two keys, found by index skips. Stops at the first new group after `most` lanes.
-- A hint says where a lane's head was last seen, to jump over the dead index entries before it.
CREATE FUNCTION queuety.walk_lanes(
    after text, before text, most integer, hint_keys text[], hint_heads bigint[]
) RETURNS queuety.lane[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_lanes queuety.lane[] := '{}';
    v_lane queuety.lane;
    v_key text COLLATE "C" := after;
    v_place bigint := 9223372036854775807;
    v_hint integer := coalesce(width_bucket(v_key, hint_keys), 0) + 1;
    v_stop text COLLATE "C" := least(hint_keys[v_hint] COLLATE "C", before);
    v_group_end text COLLATE "C";
BEGIN
    LOOP
        SELECT lane, place, queue, priority, concurrency_group, handler, concurrency_limit, is_suspect INTO v_lane
        FROM queuety.pending_jobs WHERE (lane, place) >= (v_key, v_place) AND lane < v_stop
        ORDER BY lane, place LIMIT 1;
        IF FOUND THEN
            EXIT WHEN cardinality(v_lanes) >= most AND v_lane.key > v_group_end;
            v_lanes := v_lanes || v_lane;
            EXIT WHEN most = 0;
            v_key := v_lane.key;
            v_place := 9223372036854775807;
            v_group_end := queuety.group_end(v_lane);
        ELSE
            EXIT WHEN v_stop = before;
            v_key := v_stop;
            v_place := hint_heads[v_hint];
            v_hint := v_hint + 1;
            v_stop := least(hint_keys[v_hint] COLLATE "C", before);
        END IF;
    END LOOP;
    RETURN v_lanes;
END $$;

CREATE FUNCTION queuety.band(lane queuety.lane)
RETURNS text LANGUAGE sql IMMUTABLE AS $$ SELECT lane.queue || E'\x01' || lane.priority::text $$;

CREATE FUNCTION queuety.group_end(lane queuety.lane)
RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT queuety.band(lane) || coalesce(lane.concurrency_group, '') || E'\x02'
$$;

-- The lanes that one claim looks at, in serving order: by queue, then priority, then the groups' turns.
-- A band (a queue's jobs of one priority) gives about 64 lanes, starting after its cursor. Given no
-- queues, the walk starts after the queue that the cursor '' names. `cut` lists the bands, and '',
-- that had more.
CREATE FUNCTION queuety.find_lanes(
    queues text[], cursors jsonb, hint_keys text[], hint_heads bigint[], OUT lanes queuety.lane[], OUT cut text[]
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_last constant text := repeat(chr(1114111), 3);
    v_bounds text[];
    v_after text COLLATE "C";
    v_before text COLLATE "C";
    v_first queuety.lane;
    v_band text;
    v_band_end text;
    v_cursor text COLLATE "C";
    v_found queuety.lane[];
BEGIN
    lanes := '{}';
    IF queues IS NOT NULL THEN
        FOREACH v_band IN ARRAY queues LOOP
            v_bounds := v_bounds || (v_band || E'\x01') || (v_band || E'\x02');
        END LOOP;
    ELSIF cursors ? '' THEN
        v_bounds := ARRAY[cursors ->> '', v_last, '', cursors ->> ''];
    ELSE
        v_bounds := ARRAY['', v_last];
    END IF;

    FOR k IN 1 .. cardinality(v_bounds) BY 2 LOOP
        v_after := v_bounds[k];
        v_before := v_bounds[k + 1];
        -- With no turns to keep, a few lanes are in serving order as they come.
        IF cursors = '{}' THEN
            v_found := queuety.walk_lanes(v_after, v_before, 16, hint_keys, hint_heads);
            IF cardinality(v_found) < 16 THEN
                lanes := lanes || v_found;
                CONTINUE;
            END IF;
        END IF;
        LOOP
            v_first := (queuety.walk_lanes(v_after, v_before, 0, hint_keys, hint_heads))[1];
            EXIT WHEN v_first.key IS NULL;
            IF queues IS NULL AND cardinality(lanes) >= 192 AND v_first.queue <> (lanes[cardinality(lanes)]).queue THEN
                cut := cut || ''::text;
                RETURN;
            END IF;
            v_band := queuety.band(v_first);
            v_band_end := v_first.queue || E'\x01' || (v_first.priority + 1)::text;
            v_cursor := coalesce(cursors ->> v_band, v_band);
            v_found := queuety.walk_lanes(v_cursor, v_band_end, 64, hint_keys, hint_heads);
            IF v_first.key < v_cursor AND cardinality(v_found) < 64 THEN
                v_found := v_found || queuety.walk_lanes(v_band, v_cursor, 64 - cardinality(v_found), hint_keys, hint_heads);
            END IF;
            IF cardinality(v_found) >= 64 THEN
                cut := cut || v_band;
            END IF;
            lanes := lanes || v_found;
            v_after := v_band_end;
        END LOOP;
    END LOOP;
END $$;

-- A lane that has pending jobs. `head` is the place of its oldest. `range_number` says in which range it was found.
CREATE TYPE queuety.lane AS (
    key text COLLATE "C", head bigint, queue text COLLATE "C", priority smallint, handler text COLLATE "C",
    concurrency_group text COLLATE "C", concurrency_limit integer, uses_groups text[] COLLATE "C", is_suspect boolean,
    declined_by bigint[], skips_reservations boolean, batch_key bigint, range_number integer
);

-- The lanes from `first_key` up to, but without, `end_key`. In the lane `first_key` itself, the search starts at
-- `first_place`, which lets it jump over the dead index entries of jobs that were claimed before.
CREATE TYPE queuety.lane_range AS (first_key text COLLATE "C", end_key text COLLATE "C", first_place bigint);

-- What the keys of one group's lanes, in one queue and at one priority, begin with. Such lanes take their turn together.
CREATE FUNCTION queuety.group_key(lane queuety.lane)
RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT split_part(lane.key, E'\x01', 1) || E'\x01' || split_part(lane.key, E'\x01', 2)
$$;

-- All the lanes whose keys begin with a queue's name or a group's key. \x01 follows it in each of them.
CREATE FUNCTION queuety.range_under(prefix text)
RETURNS queuety.lane_range LANGUAGE sql IMMUTABLE AS $$
    SELECT ROW(prefix || E'\x01', prefix || E'\x02', 0)::queuety.lane_range
$$;

-- All the lanes from a key on.
CREATE FUNCTION queuety.range_from(first_key text)
RETURNS queuety.lane_range LANGUAGE sql IMMUTABLE AS $$
    SELECT ROW(first_key, repeat(chr(1114111), 256), 0)::queuety.lane_range
$$;

-- A pending job with the columns of `lane`. It describes its lane if it is the first there.
CREATE VIEW queuety.lane_heads AS
SELECT lane, place, queue, priority, handler, concurrency_group, concurrency_limit, uses_groups, is_suspect, declined_by,
    skips_reservations, batch_key
FROM queuety.pending_jobs;

-- The first `most` lanes in these ranges, range by range. It skips from lane to lane in the index, and so reads one
-- job of each. The nested loops keep the order, and the LIMIT stops the recursion.
CREATE FUNCTION queuety.list_lanes(ranges queuety.lane_range[], most integer)
RETURNS queuety.lane[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT ROW(heads.*, r.ordinality)::queuety.lane FROM unnest(ranges) WITH ORDINALITY AS r, LATERAL (
            WITH RECURSIVE heads AS (
                (SELECT * FROM queuety.lane_heads WHERE (lane, place) >= (r.first_key, r.first_place) AND lane < r.end_key
                ORDER BY lane, place LIMIT 1)
                UNION ALL
                SELECT next.* FROM heads, LATERAL (
                    SELECT * FROM queuety.lane_heads WHERE lane > heads.lane AND lane < r.end_key ORDER BY lane, place LIMIT 1
                ) AS next
                WHERE heads.lane || E'\x02' < r.end_key     -- A range that ends with this lane needs no further lookup.
            )
            SELECT * FROM heads
        ) AS heads
        LIMIT most);
END $$;

-- The lanes that one claim looks at: the first `most`, and the rest of the last one's group, since any lane of a
-- group may have its oldest job. If there may be more, the search stopped before `stop_key` in range `stop_range`.
CREATE FUNCTION queuety.find_lanes(
    ranges queuety.lane_range[], most integer, OUT lanes queuety.lane[], OUT stop_range integer, OUT stop_key text
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_next queuety.lane;
    v_group queuety.lane_range;
    v_range queuety.lane_range;
    v_rest queuety.lane_range[];
BEGIN
    -- Most claims find one lane or none, which two plain lookups tell sooner than a recursive query can.
    IF cardinality(ranges) = 1 THEN
        v_range := ranges[1];
        SELECT *, 1 INTO v_next FROM queuety.lane_heads
        WHERE (lane, place) >= (v_range.first_key, v_range.first_place) AND lane < v_range.end_key ORDER BY lane, place LIMIT 1;
        IF NOT FOUND THEN
            lanes := '{}';
            RETURN;
        END IF;
        PERFORM FROM queuety.pending_jobs WHERE lane > v_next.key AND lane < v_range.end_key ORDER BY lane, place LIMIT 1;
        IF NOT FOUND THEN
            lanes := ARRAY[v_next];
            RETURN;
        END IF;
        ranges[1] := ROW(v_next.key, v_range.end_key, v_next.head);
    END IF;

    lanes := queuety.list_lanes(ranges, most + 1);
    IF cardinality(lanes) <= most THEN
        RETURN;
    END IF;
    v_next := lanes[most + 1];
    lanes := lanes[:most];
    stop_range := v_next.range_number;
    stop_key := v_next.key;
    IF queuety.group_key(v_next) <> queuety.group_key(lanes[most]) THEN
        RETURN;
    END IF;

    v_group := queuety.range_under(queuety.group_key(v_next));
    stop_key := v_group.end_key;
    v_rest := ARRAY[ROW(v_next.key, least((ranges[stop_range]).end_key, v_group.end_key), v_next.head)::queuety.lane_range];
    FOREACH v_range IN ARRAY ranges[stop_range + 1 :] LOOP
        EXIT WHEN v_range.first_key < v_next.key OR v_range.first_key >= v_group.end_key;
        v_range.end_key := least(v_range.end_key, v_group.end_key);
        v_rest := v_rest || v_range;
    END LOOP;
    FOREACH v_next IN ARRAY queuety.list_lanes(v_rest, NULL) LOOP
        v_next.range_number := v_next.range_number + stop_range - 1;
        lanes := lanes || v_next;
    END LOOP;
    stop_range := stop_range + cardinality(v_rest) - 1;
END $$;

-- The place of each lane's oldest job from `next_places` on, or NULL if it has none.
CREATE FUNCTION queuety.find_heads(lanes queuety.lane[], next_places bigint[])
RETURNS bigint[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT (SELECT place FROM queuety.pending_jobs WHERE lane = (lanes[k]).key AND place >= next_places[k] ORDER BY place LIMIT 1)
        FROM generate_subscripts(lanes, 1) AS k);
END $$;

-- The lanes outside `ranges` in which jobs have become pending, at places from `first_place` to `last_place`.
-- A worker leaves lanes that it knows to be blocked out of its ranges, and this is how it learns of new ones there.
CREATE FUNCTION queuety.find_arrivals(ranges queuety.lane_range[], first_place bigint, last_place bigint)
RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    -- The new jobs are read by their primary key. Appending '' hides their status from the planner, which would
    -- otherwise read all of the index of pending jobs.
    RETURN ARRAY(
        SELECT lane FROM (
            SELECT lane FROM queuety.job_lanes WHERE id BETWEEN first_place AND last_place AND status || '' = 'pending'
            UNION
            SELECT lane FROM queuety.pending_jobs WHERE new_place BETWEEN first_place AND last_place
        ) AS arrived
        WHERE NOT EXISTS (SELECT FROM unnest(ranges) WHERE lane >= first_key AND lane < end_key));
END $$;

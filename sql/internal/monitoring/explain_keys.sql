-- The key that a user gave as ordered_by. It is NULL for the order key of a debounced job.
CREATE FUNCTION queuety.ordered_by(order_key text)
RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN starts_with(order_key, 'key:') THEN substr(order_key, 5) END
$$;

-- Why a job is in line for its order key. All is NULL if the key is free, and about to pass to it.
CREATE FUNCTION queuety.explain_order(job_id bigint, key text, is_debounced boolean, OUT reason text, OUT detail text)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_ahead bigint := (SELECT k.job_id FROM queuety.order_keys AS k WHERE k.key = explain_order.key);
    v_name text := CASE WHEN is_debounced THEN 'its debounce key' ELSE 'the key ' || queuety.ordered_by(key) END;
BEGIN
    IF EXISTS (SELECT FROM queuety.finished_jobs WHERE id = v_ahead AND status = 'buried' AND order_key IS NOT NULL) THEN
        reason := 'behind_buried';
        detail := format('job %s holds %s and is buried; retry or cancel that job', v_ahead, v_name);
        RETURN;
    END IF;
    IF NOT queuety.is_unfinished(v_ahead, NULL) THEN
        SELECT id INTO v_ahead FROM queuety.jobs WHERE order_key = key AND status IN ('in_line', 'unfilled') ORDER BY id LIMIT 1;
    END IF;
    IF v_ahead <> job_id THEN
        reason := 'ordered';
        detail := format('job %s is ahead of it with %s', v_ahead, v_name);
    END IF;
END $$;

-- Whether an item waits for its batch to fill, by the size and the wait that its handler last published.
CREATE FUNCTION queuety.explain_batch(job_id bigint, at timestamptz, OUT detail text, OUT until timestamptz)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_job record;
    v_count integer;
BEGIN
    SELECT lane, (options -> 'batch' -> 'size')::integer AS size, (options -> 'batch' -> 'wait')::double precision AS wait
    INTO v_job FROM queuety.pending_jobs AS j, LATERAL (SELECT options FROM queuety.handlers WHERE name = j.handler) AS h
    WHERE j.id = job_id;
    SELECT count(*), min(due_at) + v_job.wait * interval '1 second' INTO v_count, until
    FROM (SELECT due_at FROM queuety.pending_jobs WHERE lane = v_job.lane ORDER BY place LIMIT coalesce(v_job.size, 0)) AS oldest;
    IF v_count < v_job.size AND until > at THEN
        detail := format('its batch has %s of %s items, and waits another %s for more', v_count, v_job.size, queuety.in_words(until - at));
    ELSE
        until := NULL;
    END IF;
END $$;

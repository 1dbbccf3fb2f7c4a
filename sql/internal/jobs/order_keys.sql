-- Jobs with one order key run one at a time. A new one is `in_line` until the key passes to it. It then holds the key
-- until it has completed or been cancelled: through its retries, and while it is buried.
--
-- A dispatch takes no lock on a key, because it may be part of a caller's transaction. It only notes the key in
-- keys_to_pass, and so does anything else that may have freed one. Workers then pass those keys on.
CREATE FUNCTION queuety.note_keys(keys text[])
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO queuety.keys_to_pass (key) SELECT DISTINCT key FROM unnest(keys) AS key WHERE key IS NOT NULL;
    IF FOUND THEN
        PERFORM queuety.notify_due(0);
    END IF;
END $$;

-- Gives each key that is free to the oldest job in line for it. It waits for no lock, and returns the keys that
-- another transaction was in the way of, or NULL.
CREATE FUNCTION queuety.pass_keys(keys text[])
RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    v_locked text[];
    v_busy text[];
    v_next record;
    v_ids bigint[];
    v_first_place bigint;
BEGIN
    v_locked := ARRAY(SELECT key FROM queuety.order_keys WHERE key = ANY (keys) FOR UPDATE SKIP LOCKED);
    IF cardinality(v_locked) < cardinality(keys) THEN
        -- One transaction at a time adds keys, so that no insert has to wait for another.
        IF pg_try_advisory_xact_lock(hashtext('queuety.order_keys'), 0) THEN
            WITH added AS (
                INSERT INTO queuety.order_keys (key) SELECT DISTINCT wanted FROM unnest(keys) AS wanted
                WHERE (SELECT key FROM queuety.order_keys WHERE key = wanted) IS NULL RETURNING key
            )
            SELECT v_locked || array_agg(key) INTO v_locked FROM added;
        END IF;
        v_busy := ARRAY(SELECT unnest(keys) EXCEPT SELECT unnest(v_locked));
    END IF;

    -- This statement's snapshot is taken after the locks, so it sees all that the keys' last holders did.
    SELECT array_agg(key) FILTER (WHERE next_id IS NULL) AS unwanted_keys,
        array_agg(next_id ORDER BY next_id) FILTER (WHERE next_id IS NOT NULL) AS ids
    INTO v_next FROM (
        SELECT key, (
            SELECT id FROM queuety.jobs WHERE order_key = k.key AND status IN ('in_line', 'unfilled') ORDER BY id LIMIT 1
        ) AS next_id
        FROM queuety.order_keys AS k
        WHERE key = ANY (v_locked) AND coalesce(
            (SELECT status IN ('in_line', 'unfilled') FROM queuety.jobs WHERE id = k.job_id),
            (SELECT status <> 'buried' OR order_key IS NULL FROM queuety.finished_jobs WHERE id = k.job_id), true)
        OFFSET 0    -- Without it, the planner would look up the next job once for each mention above.
    ) AS free;
    IF v_next.unwanted_keys IS NOT NULL THEN
        DELETE FROM queuety.order_keys WHERE key = ANY (v_next.unwanted_keys);
    END IF;
    IF v_next.ids IS NULL THEN
        RETURN nullif(v_busy, '{}');
    END IF;

    -- A job gets a new place in line, so a key with a deep backlog waits behind the others each time.
    -- Appending '' hides the status from the planner, so that it reads the rows by id.
    PERFORM queuety.make_ids_safe();
    WITH passed AS (
        UPDATE queuety.jobs SET
            status = CASE WHEN run_at IS NULL THEN 'pending' ELSE 'scheduled' END, place = nextval('queuety.job_ids')
        WHERE id = ANY (ARRAY(
            SELECT id FROM queuety.jobs WHERE id = ANY (v_next.ids) AND status || '' = 'in_line' FOR NO KEY UPDATE SKIP LOCKED))
        RETURNING id, order_key, place, run_at
    ), held AS (
        INSERT INTO queuety.order_keys SELECT order_key, id FROM passed ON CONFLICT (key) DO UPDATE SET job_id = excluded.job_id
    )
    SELECT array_agg(id), min(place) FILTER (WHERE run_at IS NULL),
        CASE WHEN count(run_at) > 0 THEN queuety.notify_due(extract(epoch FROM min(run_at) - queuety.now())) END
    INTO v_ids, v_first_place FROM passed;
    IF v_first_place IS NOT NULL THEN
        PERFORM queuety.notify_workers('j', v_first_place::text);
    END IF;
    -- A job that was locked or cancelled meanwhile needs another try. An unfilled one notes its key when it is filled.
    IF cardinality(v_ids) IS DISTINCT FROM cardinality(v_next.ids) THEN
        v_busy := v_busy || ARRAY(
            SELECT order_key FROM queuety.jobs WHERE id = ANY (v_next.ids) AND status || '' = 'in_line');
    END IF;
    RETURN nullif(v_busy, '{}');
END $$;

-- Passes on a batch of the keys that were noted. Returns the seconds until it should be called again, or NULL.
CREATE FUNCTION queuety.pass_noted_keys()
RETURNS double precision LANGUAGE plpgsql AS $$
DECLARE
    v_most constant integer := 2000;
    v_keys text[];
    v_count integer;
    v_busy text[];
BEGIN
    WITH taken AS (
        DELETE FROM queuety.keys_to_pass
        WHERE id = ANY (ARRAY(SELECT id FROM queuety.keys_to_pass ORDER BY id LIMIT v_most FOR UPDATE SKIP LOCKED))
        RETURNING key
    )
    SELECT array_agg(DISTINCT key), count(*) INTO v_keys, v_count FROM taken;
    IF v_keys IS NULL THEN
        RETURN NULL;
    END IF;
    v_busy := queuety.pass_keys(v_keys);
    INSERT INTO queuety.keys_to_pass (key) SELECT unnest(v_busy);
    RETURN CASE WHEN v_count = v_most THEN 0 WHEN v_busy IS NOT NULL THEN 0.01 END;
END $$;

-- Cancels those of the jobs that are buried and hold an order key, which frees it. Returns how many.
CREATE FUNCTION queuety.cancel_buried_holders(ids bigint[])
RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    v_keys text[];
BEGIN
    WITH cancelled AS (
        UPDATE queuety.finished_jobs SET status = 'cancelled'
        WHERE id = ANY (ids) AND status || '' = 'buried' AND order_key IS NOT NULL RETURNING order_key
    )
    SELECT array_agg(order_key) INTO v_keys FROM cancelled;
    PERFORM queuety.note_keys(v_keys);
    RETURN coalesce(cardinality(v_keys), 0);
END $$;

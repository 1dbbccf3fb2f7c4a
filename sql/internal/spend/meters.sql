-- A meter holds the sum of the ledger for one run, tree or account. Whoever changes a charge locks its meters
-- first, so the two always agree. Meters are apart from the rows of runs and trees so that a charge never waits
-- for a move, which a caller's transaction may hold open.

-- The meters that a charge counts against: its run's, those of the run's trees, and its account's.
CREATE FUNCTION queuety.meters_of(run bigint, account_name text)
RETURNS TABLE (meter_ids bigint[], root_id bigint) LANGUAGE sql STABLE AS $$
    SELECT array_remove(r.id || r.trees || (SELECT meter_id FROM queuety.accounts WHERE name = account_name), NULL),
        coalesce(r.root_id, r.id)
    FROM (SELECT) AS always LEFT JOIN queuety.runs AS r ON r.id = run
$$;

-- Makes the meters that these runs and accounts lack. They are made in one order, so two callers can't deadlock.
CREATE FUNCTION queuety.create_meters(runs bigint[], accounts text[])
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    -- NOT EXISTS comes first, since ON CONFLICT would wait for whoever is updating a row that exists.
    IF accounts <> '{}' THEN
        WITH created AS (
            INSERT INTO queuety.accounts (name, meter_id)
            SELECT wanted, queuety.next_id('queuety.run_ids') FROM unnest(accounts) AS wanted
            WHERE NOT EXISTS (SELECT FROM queuety.accounts WHERE name = wanted) ORDER BY wanted
            ON CONFLICT DO NOTHING RETURNING meter_id
        )
        INSERT INTO queuety.meters (id, spend) SELECT meter_id, 0 FROM created;
    END IF;
    IF runs <> '{}' THEN
        INSERT INTO queuety.meters (id, spend)
        SELECT r.id, 0 FROM queuety.runs AS r
        WHERE r.id = ANY (runs) AND NOT EXISTS (SELECT FROM queuety.meters WHERE id = r.id) ORDER BY r.id
        ON CONFLICT DO NOTHING;
    END IF;
END $$;

-- Locks meters in the order of their ids, and returns those that it could not get in a quarter of a second. A batch
-- of charges holds a meter only for one commit. Whatever holds one for longer must not stop the charges of others.
CREATE FUNCTION queuety.lock_meters(ids bigint[])
RETURNS bigint[] LANGUAGE plpgsql SET lock_timeout = '250ms' AS $$
BEGIN
    PERFORM FROM queuety.meters WHERE id = ANY (ids) ORDER BY id FOR NO KEY UPDATE;
    RETURN '{}';
EXCEPTION WHEN lock_not_available THEN
    RETURN ARRAY(
        SELECT id FROM queuety.meters WHERE id = ANY (ids)
        EXCEPT SELECT id FROM (SELECT id FROM queuety.meters WHERE id = ANY (ids) FOR NO KEY UPDATE SKIP LOCKED) AS free);
END $$;

-- A meter's limit, and what counts against that. `budget` is the name that a refusal gives.
CREATE TYPE queuety.meter_limit AS (id bigint, budget text, allowed numeric, used numeric);

-- The limits that the run has now: its definition's, with those of set_limits on top.
CREATE FUNCTION queuety.run_limit(run bigint, name text)
RETURNS bigint LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_limits jsonb;
BEGIN
    SELECT (SELECT limits FROM queuety.definitions WHERE hash = r.definition) || coalesce(r.progress::jsonb -> 'limits', '{}')
    INTO v_limits FROM queuety.runs AS r WHERE r.id = run;
    IF FOUND AND v_limits IS NULL THEN
        RAISE no_data_found USING MESSAGE = format('the definition of run %s is missing, so its limits are unknown', run);
    END IF;
    RETURN (v_limits ->> name)::bigint;
END $$;

-- Those of the meters that have a limit, in the order of their ids.
CREATE FUNCTION queuety.find_meter_limits(ids bigint[], at timestamptz)
RETURNS queuety.meter_limit[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT ROW(m.id, found.budget, found.allowed, found.used)::queuety.meter_limit
        FROM queuety.meters AS m, LATERAL (
            SELECT 'max_spend', queuety.run_limit(m.id, 'max_spend'), m.spend::numeric + m.inherited
            UNION ALL
            SELECT 'max_tree_spend', max_tree_spend, m.spend::numeric + m.inherited FROM queuety.trees WHERE id = m.id
            UNION ALL
            SELECT 'allowance', b."limit", b.spent FROM queuety.accounts AS a, queuety.balance_of(a.name, at) AS b
            WHERE a.meter_id = m.id
        ) AS found (budget, allowed, used)
        WHERE m.id = ANY (ids) AND found.allowed IS NOT NULL ORDER BY m.id);
END $$;

-- What one charge, which was made `at`, adds to each of its meters.
CREATE TYPE queuety.meter_change AS (meter_ids bigint[], at timestamptz, spend bigint, unsettled bigint);

-- Adds up the changes, and updates each meter once. The caller has locked the meters.
CREATE FUNCTION queuety.change_meters(changes queuety.meter_change[])
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    WITH sums AS (
        SELECT meter_id, queuety.quarter_of(c.at) AS quarter, sum(c.spend) AS spend, sum(c.unsettled) AS unsettled
        FROM unnest(changes) AS c, unnest(c.meter_ids) AS meter_id GROUP BY 1, 2
    ), totals AS (
        UPDATE queuety.meters AS m SET spend = m.spend + total.spend, unsettled = m.unsettled + total.unsettled
        FROM (SELECT meter_id, sum(spend) AS spend, sum(unsettled) AS unsettled FROM sums GROUP BY meter_id) AS total
        WHERE m.id = total.meter_id
    )
    -- A settle belongs to the time of its charge, so it also corrects the readings that were taken since.
    UPDATE queuety.account_readings AS r SET spend = r.spend + late.spend, unsettled = r.unsettled + late.unsettled
    FROM (
        SELECT later.meter_id, later.at, sum(sums.spend) AS spend, sum(sums.unsettled) AS unsettled
        FROM sums JOIN queuety.account_readings AS later ON later.meter_id = sums.meter_id AND later.at > sums.quarter
        GROUP BY 1, 2
    ) AS late
    WHERE r.meter_id = late.meter_id AND r.at = late.at;
END $$;

-- Tells the charges that wait at these meters to try again, and returns the meters that had any.
CREATE FUNCTION queuety.wake_charges(ids bigint[])
RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    v_woken bigint[];
BEGIN
    WITH woken AS (UPDATE queuety.meters SET has_waiters = false WHERE id = ANY (ids) AND has_waiters RETURNING id)
    SELECT array_agg(id) INTO v_woken FROM woken;
    PERFORM pg_notify('queuety.spend', id::text) FROM unnest(v_woken) AS id;
    RETURN v_woken;
END $$;

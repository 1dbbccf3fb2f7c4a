-- Locks keys until commit. They share 32 advisory locks, taken in order: a lock for each key would
-- run out of shared memory, and a locked row would cost a write. False if one is taken and it may not wait.
CREATE FUNCTION queuety.lock_buckets(family text, keys text[], waits boolean DEFAULT true)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    v_bucket integer;
BEGIN
    IF cardinality(keys) = 1 AND pg_try_advisory_xact_lock(hashtext('queuety.' || family), queuety.bucket(keys[1])) THEN
        RETURN true;
    END IF;
    FOR v_bucket IN SELECT DISTINCT queuety.bucket(key) FROM unnest(keys) AS key ORDER BY 1 LOOP
        CONTINUE WHEN pg_try_advisory_xact_lock(hashtext('queuety.' || family), v_bucket);
        IF NOT waits THEN
            RETURN false;
        END IF;
        PERFORM pg_advisory_xact_lock(hashtext('queuety.' || family), v_bucket);
    END LOOP;
    RETURN true;
END $$;

CREATE FUNCTION queuety.bucket(key text)
RETURNS integer LANGUAGE sql IMMUTABLE AS $$ SELECT hashtext(key COLLATE "C") & 31 $$;

CREATE FUNCTION queuety.lock_scopes(keys text[], waits boolean)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        RAISE invalid_transaction_state USING MESSAGE = 'a claim needs READ COMMITTED, or it would pass its budgets';
    END IF;
    RETURN queuety.lock_buckets('scopes', keys, waits);
END $$;

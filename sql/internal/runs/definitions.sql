-- A definition is stored while any run has it, and for the app's retention after it was last used.
--
-- No index leads from a definition to its runs, since every dispatch would pay for it. Instead a dispatch makes sure
-- that `used_at` is less than an hour old. Retention looks for the runs only of definitions that are much older.

-- Stores those of the definitions that are missing, and marks them all as used. `given` is a list of rows.
CREATE FUNCTION queuety.store_definitions(given text)
RETURNS void LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    v_rows queuety.definitions[] := ARRAY(SELECT jsonb_populate_recordset(NULL::queuety.definitions, given::jsonb));
BEGIN
    PERFORM queuety.mark_definitions_used(ARRAY(SELECT hash FROM unnest(v_rows)));
    INSERT INTO queuety.definitions (hash, name, version, is_machine, is_durable, limits, document, used_at)
    SELECT hash, name, version, is_machine, is_durable, limits, document, queuety.now() FROM unnest(v_rows) ORDER BY hash
    ON CONFLICT DO NOTHING;
END $$;

-- Marks these definitions, and those of all the children that they can start. A document names those by hash.
CREATE FUNCTION queuety.mark_definitions_used(hashes text[])
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    hashes := ARRAY(
        WITH RECURSIVE used (hash) AS (
            SELECT unnest(hashes) COLLATE "C"
            UNION
            SELECT child[1] COLLATE "C" FROM used, regexp_matches(
                (SELECT document FROM queuety.definitions WHERE hash = used.hash), '"definition":"([0-9a-f]{64})"', 'g') AS child
        )
        SELECT hash FROM used);
    -- They are locked in order, so that two callers can't deadlock.
    UPDATE queuety.definitions SET used_at = queuety.now() WHERE hash = ANY (ARRAY(
        SELECT hash FROM queuety.definitions WHERE hash = ANY (hashes) ORDER BY hash FOR NO KEY UPDATE));
END $$;

-- Whether a dispatch may count on these definitions without storing them. Until its transaction ends, which may take
-- long if it is a caller's, the shared locks keep retention from deleting them.
CREATE FUNCTION queuety.hold_definitions(hashes text[])
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    v_used_since timestamptz := queuety.now() - interval '1 hour';
    v_hash text;
BEGIN
    FOREACH v_hash IN ARRAY hashes LOOP
        PERFORM pg_advisory_xact_lock_shared(hashtext('queuety.definitions'), queuety.bucket(v_hash));
    END LOOP;
    RETURN cardinality(hashes) = (SELECT count(*) FROM queuety.definitions WHERE hash = ANY (hashes) AND used_at > v_used_since);
END $$;

-- Retention's first step. Returns the buckets that have an old definition and no dispatch under way. From here on,
-- a dispatch of such a definition marks it as used, so a walk through the runs finds all its other users.
CREATE FUNCTION queuety.find_old_definitions(used_before timestamptz)
RETURNS integer[] LANGUAGE plpgsql AS $$
DECLARE
    v_buckets integer[] := ARRAY(SELECT DISTINCT queuety.bucket(hash) FROM queuety.definitions WHERE used_at < used_before);
BEGIN
    RETURN ARRAY(SELECT bucket FROM unnest(v_buckets) AS bucket WHERE pg_try_advisory_xact_lock(hashtext('queuety.definitions'), bucket));
END $$;

-- The second step, for one page of runs: marks their old definitions. Returns the id to go on from, or NULL.
CREATE FUNCTION queuety.mark_definitions_of_runs(used_before timestamptz, last_seen bigint)
RETURNS bigint LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    v_hashes text[];
    v_last bigint;
BEGIN
    SELECT array_agg(DISTINCT definition), max(id) INTO v_hashes, v_last
    FROM (SELECT id, definition FROM queuety.runs WHERE id > last_seen ORDER BY id LIMIT 2000) AS page;
    PERFORM queuety.mark_definitions_used(ARRAY(SELECT hash FROM queuety.definitions WHERE hash = ANY (v_hashes) AND used_at < used_before));
    RETURN v_last;
END $$;

-- The third step: deletes a batch of those that are still old. Returns whether more are left.
CREATE FUNCTION queuety.delete_old_definitions(used_before timestamptz, buckets integer[])
RETURNS boolean LANGUAGE plpgsql SET jit = off AS $$
DECLARE
    v_count integer;
BEGIN
    DELETE FROM queuety.definitions WHERE hash = ANY (ARRAY(
        SELECT hash FROM queuety.definitions WHERE used_at < used_before AND queuety.bucket(hash) = ANY (buckets)
        LIMIT 2000 FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS v_count = ROW_COUNT;
    RETURN v_count = 2000;
END $$;

-- A failover to a replica that lagged, or a restore, sets every sequence back, while processes and users still
-- hold the ids that were lost. So ids are drawn through next_id(). The first time that it runs on a server that has
-- just started, or on restored tables, it moves all sequences past any id that can have been given out.

-- Ids stay below 2^53, where JSON readers are exact. This MAXVALUE also marks a sequence as one to be moved.
ALTER SEQUENCE queuety.job_ids MAXVALUE 9007199254740991;
ALTER SEQUENCE queuety.run_ids MAXVALUE 9007199254740991;
ALTER SEQUENCE queuety.claims MAXVALUE 9007199254740991;
CREATE SEQUENCE queuety.worker_ids MAXVALUE 9007199254740991;
CREATE SEQUENCE queuety.chunk_ids MAXVALUE 9007199254740991;
SELECT setval('queuety.worker_ids', nextval(pg_get_serial_sequence('queuety.workers', 'id')), false);
SELECT setval('queuety.chunk_ids', nextval(pg_get_serial_sequence('queuety.chunks', 'id')), false);

-- A number for this run of this server, with these very tables. Another server has another start time, and a
-- restore puts a table in another file.
CREATE FUNCTION queuety.server_fingerprint() RETURNS bigint LANGUAGE sql STABLE AS $$
    SELECT hashtextextended(
        pg_relation_filepath('queuety.schema_version'), (date_part('epoch', pg_postmaster_start_time()) * 1e6::float8)::bigint)
$$;

-- The fingerprint under which the sequences are known to be safe. It is kept in a sequence, because that is read
-- with no query, and is written at once for everyone, whatever becomes of the writer's transaction.
CREATE SEQUENCE queuety.safe_fingerprint MINVALUE -9223372036854775808;

-- Nothing records how far the lost ids went, so the clock gives the bound: the sequences move to the microseconds
-- since 2025, and ids are drawn far more slowly than a million a second. Always returns true.
CREATE FUNCTION queuety.skip_lost_ids() RETURNS boolean LANGUAGE plpgsql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_by_clock bigint := (date_part('epoch', clock_timestamp() - '2025-01-01 00:00+00') * 1e6)::bigint;
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('queuety.ids'), 0);
    IF pg_sequence_last_value('queuety.safe_fingerprint') IS DISTINCT FROM queuety.server_fingerprint() THEN
        -- A clock that is behind the ids, or is centuries ahead, is no guide. Then they take a long leap, of a
        -- random length so that two restores of one dump don't land on the same ids.
        PERFORM setval(seqrelid, CASE WHEN v_by_clock BETWEEN last_id + 100000 AND seqmax / 2 THEN v_by_clock
            ELSE last_id + ((1 + random()) * 1e10)::bigint END)
        FROM (
            SELECT seqrelid, seqmax, coalesce(pg_sequence_last_value(seqrelid), 0) AS last_id
            FROM pg_sequence JOIN pg_class ON oid = seqrelid
            WHERE seqmax = 9007199254740991
                AND relnamespace = (SELECT relnamespace FROM pg_class WHERE oid = 'queuety.job_ids'::regclass)
        ) AS id_sequences;
        PERFORM setval('queuety.safe_fingerprint', queuety.server_fingerprint());
    END IF;
    -- Leaving the block by an error frees the lock now, and not when the caller's transaction ends.
    -- What setval did is never rolled back.
    RAISE SQLSTATE 'QT001';
EXCEPTION WHEN SQLSTATE 'QT001' THEN
    RETURN true;
END $$;

-- Always returns true. After it, nextval() is safe for the rest of the transaction, so what draws many ids
-- need call it only once. This function and the next are plain SQL, so that the planner inlines them.
CREATE FUNCTION queuety.make_ids_safe() RETURNS boolean LANGUAGE sql VOLATILE AS $$
    SELECT CASE WHEN pg_sequence_last_value('queuety.safe_fingerprint') = queuety.server_fingerprint() THEN true
        ELSE queuety.skip_lost_ids() END
$$;

CREATE FUNCTION queuety.next_id(ids regclass) RETURNS bigint LANGUAGE sql VOLATILE AS $$
    SELECT CASE WHEN queuety.make_ids_safe() THEN nextval(ids) END
$$;

ALTER TABLE queuety.jobs ALTER id SET DEFAULT queuety.next_id('queuety.job_ids');
ALTER TABLE queuety.workers ALTER id DROP IDENTITY, ALTER id SET DEFAULT queuety.next_id('queuety.worker_ids');
ALTER TABLE queuety.chunks ALTER id DROP IDENTITY, ALTER id SET DEFAULT queuety.next_id('queuety.chunk_ids');

-- A new schema has lost no ids, and counts from 1.
SELECT setval('queuety.safe_fingerprint', queuety.server_fingerprint()) FROM queuety.schema_version WHERE version = 0;

-- Under a publication, PostgreSQL changes no row of a table that has no primary key.
ALTER TABLE queuety.uncommitted_descendants ADD id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY;
DELETE FROM queuety.recovery WHERE ctid <> (SELECT ctid FROM queuety.recovery ORDER BY ended_at DESC LIMIT 1);
ALTER TABLE queuety.recovery ADD PRIMARY KEY (ended_at);

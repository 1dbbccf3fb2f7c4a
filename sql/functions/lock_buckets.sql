-- Locks keys until commit. They share 32 advisory locks, taken in order: a lock for each key would
-- run out of shared memory, and a locked row would cost a write.
CREATE OR REPLACE FUNCTION queuety.lock_buckets(family text, keys text[])
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('queuety.' || family), bucket)
    FROM (SELECT DISTINCT hashtext(key COLLATE "C") & 31 AS bucket FROM unnest(keys) AS key ORDER BY 1) AS sorted;
END $$;

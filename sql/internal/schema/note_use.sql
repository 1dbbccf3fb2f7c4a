-- Records that a process still uses this function set, and returns the sets that none has used for a month.
-- It has its owner's rights, so that a process counts however narrow its role is.
CREATE FUNCTION queuety.note_use(own_checksum text)
RETURNS text[] LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF current_setting('transaction_read_only')::boolean THEN
        RETURN '{}';
    END IF;
    -- When many processes start together, one of them writes and none waits.
    UPDATE queuety.function_sets SET used_at = now() WHERE checksum IN (
        SELECT checksum FROM queuety.function_sets
        WHERE checksum = own_checksum AND used_at < now() - interval '10 minutes' FOR UPDATE SKIP LOCKED);
    RETURN ARRAY(
        SELECT checksum FROM queuety.function_sets
        WHERE checksum <> own_checksum AND NOT serves_public AND used_at < now() - interval '30 days');
END $$;

-- One batch of the ledger's retention. Returns whether more is left. It changes no meter, and so no balance.
-- With no `keep`, the ledger's rows stay.
CREATE FUNCTION queuety.purge_ledger(keep interval)
RETURNS boolean LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := queuety.now();
    v_charges integer;
    v_readings integer;
BEGIN
    -- What is left of the open charges of processes that died.
    DELETE FROM queuety.open_charges WHERE id = ANY (ARRAY(
        SELECT id FROM queuety.open_charges AS o
        WHERE made_at < v_now - interval '1 minute' AND NOT EXISTS (SELECT FROM queuety.held_charges WHERE id = o.id)
        FOR UPDATE SKIP LOCKED));
    DELETE FROM queuety.charges WHERE id = ANY (ARRAY(
        SELECT id FROM queuety.charges AS c
        WHERE at < v_now - keep AND NOT EXISTS (SELECT FROM queuety.open_charges WHERE id = c.id)
        ORDER BY at LIMIT 5000 FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS v_charges = ROW_COUNT;
    -- No period is longer than 31 days.
    DELETE FROM queuety.account_readings WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM queuety.account_readings WHERE at < v_now - interval '35 days' LIMIT 5000 FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS v_readings = ROW_COUNT;
    RETURN v_charges = 5000 OR v_readings = 5000;
END $$;

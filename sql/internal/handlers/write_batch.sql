-- All that one process's handlers have ready to store, in one statement and one commit. The batch and its reply
-- are the JSON of Batch and BatchReply in queuety_async/writes/batch.py.
--
-- It waits for no row of a job, run or tree, any of which a user's transaction may hold. Every batch takes its locks
-- in this order. The meters come last, since those are what other processes are most likely to be waiting for.
--
-- The plans are pinned to lookups by index, because these tables' statistics are always stale.
CREATE FUNCTION queuety.write_batch(document text)
RETURNS text LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off SET enable_mergejoin = off
SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    v_batch jsonb := document::jsonb;
    v_attached boolean[];
    v_found queuety.found_attachment[];
    v_emitted boolean[];
    v_charges queuety.charge_reply[];
    v_deferred bigint[];
    v_woken bigint[];
BEGIN
    IF v_batch ? 'attachments' THEN
        v_attached := queuety.store_attachments(v_batch -> 'attachments');
    END IF;
    IF v_batch ? 'lookups' THEN
        v_found := queuety.find_attachments(v_batch -> 'lookups');
    END IF;
    IF v_batch ? 'emissions' THEN
        v_emitted := queuety.emit_chunks(v_batch -> 'emissions');
    END IF;
    IF v_batch ?| '{endings,charges}' THEN
        SELECT replies, deferred, woken INTO v_charges, v_deferred, v_woken
        FROM queuety.store_charges(v_batch -> 'endings', v_batch -> 'charges');
    END IF;
    IF v_batch ? 'unstalled' THEN
        PERFORM queuety.mark_stalled(ARRAY(SELECT jsonb_array_elements_text(v_batch -> 'unstalled')::bigint), false);
    END IF;
    IF v_batch ? 'awaited' THEN
        PERFORM queuety.note_awaited(v_batch -> 'awaited');
    END IF;
    RETURN json_strip_nulls(json_build_object(
        'attached', v_attached, 'found', v_found, 'emitted', v_emitted, 'charges', v_charges, 'deferred', v_deferred,
        'woken', v_woken))::text;
END $$;

-- Writes limits. Each change names a scope and the columns to set. When this commits, no claim that
-- knew the old limits is still under way.
CREATE FUNCTION queuety.set_limits(changes jsonb)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_change jsonb;
    v_old queuety.limits;
    v_new queuety.limits;
    v_old_window interval;
    v_new_window interval;
BEGIN
    FOR v_change IN SELECT jsonb_array_elements(changes) LOOP
        -- Read twice, so that only a real change takes the lock.
        FOR pass IN 1 .. 2 LOOP
            SELECT * INTO v_old FROM queuety.limits
            WHERE scope = v_change ->> 'scope' AND is_pattern = (v_change -> 'is_pattern')::boolean;
            v_new := jsonb_populate_record(v_old, v_change);
            EXIT WHEN v_new IS NOT DISTINCT FROM v_old;
            PERFORM pg_advisory_xact_lock(hashtext('queuety.limits'), 0);
        END LOOP;
        CONTINUE WHEN v_new IS NOT DISTINCT FROM v_old;

        -- A start is kept only for the longest window of its time, so a longer window may lack it.
        v_old_window := queuety.longest_window(coalesce(v_old.live_rates, v_old.declared_rates));
        v_new_window := queuety.longest_window(coalesce(v_new.live_rates, v_new.declared_rates));
        IF v_old_window IS NULL OR v_new_window > v_old_window THEN
            v_new.counts_since := queuety.steady_now();
        ELSIF v_new_window IS NULL THEN
            -- A pattern's rates take the place of those that are removed.
            UPDATE queuety.limits SET counts_since = queuety.steady_now()
            WHERE is_pattern AND starts_with(v_new.scope, scope)
                AND queuety.longest_window(coalesce(live_rates, declared_rates)) > v_old_window;
        END IF;
        DELETE FROM queuety.limits WHERE scope = v_new.scope AND is_pattern = v_new.is_pattern;
        INSERT INTO queuety.limits SELECT v_new.*
        WHERE num_nonnulls(v_new.declared_budget, v_new.live_budget, v_new.declared_rates, v_new.live_rates, v_new.paused_until) > 0;
        UPDATE queuety.jobs SET status = 'pending' WHERE status = 'oversized' AND (
            starts_with('queue:' || queue, v_new.scope) OR starts_with('group:' || concurrency_group, v_new.scope)
            OR EXISTS (SELECT FROM unnest(uses_groups) AS used WHERE starts_with('group:' || used, v_new.scope))
            OR starts_with('handler:' || handler, v_new.scope));
        PERFORM queuety.notify_workers('j', '0');
    END LOOP;
END $$;

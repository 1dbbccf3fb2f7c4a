-- How many units more, or fewer, some work that was admitted at a time of steady_now() has really used.
CREATE TYPE queuety.rate_correction AS (scope text COLLATE "C", admitted_at timestamptz, change numeric);

-- NULL if there is no rate.
CREATE FUNCTION queuety.longest_window(rates jsonb)
RETURNS interval LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN (SELECT max(per) FROM jsonb_to_recordset(rates) AS rate (per double precision)) * interval '1 second';
END $$;

-- Further units count from now. Units that were not used leave the span in which they were counted, and can be
-- used at once. There is nothing to give back if that span has expired, or if the scope's present rates may
-- not have counted them. The caller holds the scopes' locks.
CREATE FUNCTION queuety.correct_rates(corrections queuety.rate_correction[])
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_scope queuety.scope;
    v_longest interval;
    v_counted_since timestamptz;
    v_correction queuety.rate_correction;
    v_grown queuety.scope[];
BEGIN
    FOREACH v_scope IN ARRAY queuety.find_limits(ARRAY(SELECT DISTINCT scope FROM unnest(corrections)), queuety.now()) LOOP
        CONTINUE WHEN v_scope.rates IS NULL;
        v_longest := queuety.longest_window(v_scope.rates);
        v_counted_since := (
            SELECT max(coalesce(counts_since, '-infinity')) FROM (
                SELECT * FROM queuety.limits WHERE is_pattern AND starts_with(v_scope.key, scope)
                UNION ALL
                SELECT * FROM queuety.limits WHERE NOT is_pattern AND scope = v_scope.key
            ) AS found WHERE coalesce(live_rates, declared_rates) IS NOT NULL);
        FOREACH v_correction IN ARRAY corrections LOOP
            CONTINUE WHEN v_correction.scope <> v_scope.key;
            IF v_correction.change > 0 THEN
                v_scope.started_rate := least(v_scope.started_rate + v_correction.change, 9223372036854775807);
            ELSIF v_correction.admitted_at > queuety.steady_now() - v_longest AND v_correction.admitted_at >= v_counted_since THEN
                UPDATE queuety.rate_spans SET units = greatest(0, units + v_correction.change)
                WHERE scope = v_scope.key AND ends_at = (
                    SELECT ends_at FROM queuety.rate_spans
                    WHERE scope = v_scope.key AND ends_at >= v_correction.admitted_at AND last_start >= v_correction.admitted_at
                    ORDER BY ends_at LIMIT 1);
            END IF;
        END LOOP;
        v_grown := v_grown || v_scope;
    END LOOP;
    IF v_grown IS NOT NULL THEN
        PERFORM queuety.record_starts(v_grown);
    END IF;
END $$;

-- Gives back what the rates counted for a claimed job, or a batch, whose handler will not be called. The worker calls
-- this at most once, before it settles the job. An exchange can't do it, since it may lock scopes only for its claim.
CREATE FUNCTION queuety.refund_start(job_id bigint, job_claim bigint)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_refunds queuety.rate_correction[];
BEGIN
    PERFORM pg_advisory_xact_lock_shared(hashtext('queuety.limits'), 0);
    -- The amounts are those of rate_of.
    v_refunds := ARRAY(
        SELECT ROW(counted.scope, j.started_at - (SELECT stepped FROM queuety.clock), -counted.units)::queuety.rate_correction
        FROM queuety.jobs AS j, LATERAL (
            VALUES ('handler:' || j.handler, 1), ('queue:' || j.queue, j.rate_units), ('group:' || j.concurrency_group, j.rate_units)
            UNION ALL SELECT 'group:' || name, units FROM unnest(j.uses_groups, j.uses_units) AS used (name, units)
        ) AS counted (scope, units)
        WHERE j.id = job_id AND j.claim = job_claim AND counted.scope IS NOT NULL);
    IF v_refunds <> '{}' THEN
        PERFORM queuety.lock_scopes(ARRAY(SELECT scope FROM unnest(v_refunds)), true);
        PERFORM queuety.correct_rates(v_refunds);
    END IF;
END $$;

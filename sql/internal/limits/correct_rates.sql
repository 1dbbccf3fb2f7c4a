-- How many units more, or fewer, some work that was admitted at a time of steady_now() has really used.
CREATE TYPE queuety.rate_correction AS (scope text COLLATE "C", admitted_at timestamptz, change numeric);

-- Further units count from now. Units that were not used leave the span in which they were counted, and can be
-- used at once. If that span has expired, there is nothing to give back. The caller holds the scopes' locks.
CREATE FUNCTION queuety.correct_rates(corrections queuety.rate_correction[])
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_scope queuety.scope;
    v_longest interval;
    v_correction queuety.rate_correction;
    v_grown queuety.scope[];
BEGIN
    FOREACH v_scope IN ARRAY queuety.find_limits(ARRAY(SELECT DISTINCT scope FROM unnest(corrections)), queuety.now()) LOOP
        CONTINUE WHEN v_scope.rates IS NULL;
        v_longest := (SELECT max(per) FROM jsonb_to_recordset(v_scope.rates) AS rate (per double precision)) * interval '1 second';
        FOREACH v_correction IN ARRAY corrections LOOP
            CONTINUE WHEN v_correction.scope <> v_scope.key;
            IF v_correction.change > 0 THEN
                v_scope.started_rate := least(v_scope.started_rate + v_correction.change, 9223372036854775807);
            ELSIF v_correction.admitted_at > queuety.steady_now() - v_longest THEN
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

-- Each of a scope's rates, and the units that have started in its window. `at` is a time of steady_now().
--
-- The window has no upper end. So if the clock steps back, what started before the step still counts.
-- It is plain SQL, so that the planner merges it into the query that calls it.
CREATE FUNCTION queuety.rate_windows(key text, rates jsonb, at timestamptz)
RETURNS TABLE (units bigint, per double precision, used numeric, span_count bigint) LANGUAGE sql STABLE AS $$
    SELECT rate.units, rate.per, spans.*
    FROM jsonb_to_recordset(rates) AS rate (units bigint, per double precision), LATERAL (
        SELECT coalesce(sum(s.units), 0), count(*) FROM queuety.rate_spans AS s
        WHERE s.scope = key COLLATE "C" AND s.ends_at > at - rate.per * interval '1 second'
            AND s.last_start > at - rate.per * interval '1 second'
    ) AS spans
$$;

-- The rate that keeps `needed` more units waiting the longest, its use, and the seconds until they fit.
CREATE FUNCTION queuety.find_rate_wait(
    scope queuety.scope, needed numeric, OUT units bigint, OUT per double precision, OUT used numeric,
    OUT seconds double precision
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_key text := scope.key;
    v_rates jsonb := scope.rates;
    v_now timestamptz := queuety.steady_now();
BEGIN
    SELECT w.units, w.per, w.used, CASE WHEN w.used + needed <= w.units THEN 0 ELSE w.per + coalesce((
        -- They fit when this span leaves the window, with all before it.
        SELECT date_part('epoch', last_start - v_now) FROM (
            SELECT last_start, sum(s.units) OVER (ORDER BY ends_at) AS freed FROM queuety.rate_spans AS s
            WHERE s.scope = v_key AND ends_at > v_now - w.per * interval '1 second'
                AND last_start > v_now - w.per * interval '1 second'
        ) AS leaving WHERE freed >= w.used + needed - w.units LIMIT 1), 0) END
    INTO units, per, used, seconds
    FROM queuety.rate_windows(v_key, v_rates, v_now) AS w ORDER BY 4 DESC, w.units LIMIT 1;
END $$;

-- A window is divided into this many spans. A start can count for up to one span longer than its window.
CREATE FUNCTION queuety.spans_in_window()
RETURNS integer LANGUAGE sql IMMUTABLE AS $$ SELECT 128 $$;

-- Adds what a claim has admitted to each rate. The caller holds the scopes' locks.
CREATE FUNCTION queuety.record_starts(scopes queuety.scope[])
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_now timestamptz;
    v_scope queuety.scope;
    v_per double precision;
    v_shortest double precision;
    v_longest double precision;
    v_span interval;
    v_end timestamptz;
BEGIN
    FOREACH v_scope IN ARRAY scopes LOOP
        CONTINUE WHEN coalesce(v_scope.started_rate, 0) = 0;
        IF v_now IS NULL THEN
            v_now := queuety.steady_now();
        END IF;
        v_shortest := NULL;
        v_longest := NULL;
        FOR k IN 0 .. jsonb_array_length(v_scope.rates) - 1 LOOP
            v_per := (v_scope.rates -> k -> 'per')::double precision;
            v_shortest := least(v_shortest, v_per);
            v_longest := greatest(v_longest, v_per);
        END LOOP;
        v_span := greatest(v_shortest / queuety.spans_in_window(), 0.000001) * interval '1 second';
        v_end := date_bin(v_span, v_now, 'epoch') + v_span;
        INSERT INTO queuety.rate_spans AS s (scope, ends_at, last_start, units, expires_at)
        VALUES (v_scope.key, v_end, v_now, v_scope.started_rate, v_end + v_longest * interval '1 second')
        ON CONFLICT (scope, ends_at) DO UPDATE SET
            units = s.units + excluded.units, last_start = greatest(s.last_start, excluded.last_start),
            expires_at = greatest(s.expires_at, excluded.expires_at);
        IF v_scope.span_count > (jsonb_array_length(v_scope.rates) + 0.5) * queuety.spans_in_window() THEN
            PERFORM queuety.merge_spans(v_scope.key, v_scope.rates, v_now);
        END IF;
    END LOOP;
END $$;

-- Spans are made as short as a scope's shortest window needs. This merges those that only its longer windows still
-- hold, so that summing a day takes no longer than summing a minute. Units only ever move to a later time.
CREATE FUNCTION queuety.merge_spans(key text, rates jsonb, at timestamptz)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_merged queuety.rate_spans[];
BEGIN
    WITH old AS (
        DELETE FROM queuety.rate_spans WHERE scope = key AND expires_at > at RETURNING *
    )
    SELECT ARRAY(
        SELECT ROW(key, max(ends_at), max(last_start), sum(units), max(expires_at))::queuety.rate_spans
        FROM old, LATERAL (
            SELECT coalesce(min(per) FILTER (WHERE last_start > at - per * interval '1 second'), max(per)) AS per
            FROM jsonb_to_recordset(rates) AS rate (per double precision)
        ) AS shortest
        GROUP BY per, floor(date_part('epoch', last_start) / per * queuety.spans_in_window())
    ) INTO v_merged;
    INSERT INTO queuety.rate_spans SELECT * FROM unnest(v_merged);
END $$;

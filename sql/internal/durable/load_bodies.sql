-- Loads the runs of durable functions, each with the rest of its record and with its news, all in one snapshot.
-- `requests` is a list of BodyRequest (durable/storage.py), and `news` is a News (durable/driver.py).
--
-- The plans are pinned as in commit_alone. OFFSET 0 keeps the subquery one index lookup for each run.
CREATE FUNCTION queuety.load_bodies(requests text)
RETURNS TABLE (
    place bigint, id bigint, revision bigint, definition text, progress text, trees bigint[],
    facts text[], fact_values text[], news text
) LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off
SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_column
DECLARE
    -- The times in a record are by the steady clock, so a step of the database's clock moves no timer.
    -- A signal or result from before a step back would seem to lie in the future, and so counts as arriving now.
    v_stepped interval := (SELECT stepped FROM queuety.clock WHERE is_the_row);
    v_now double precision := date_part('epoch', queuety.now() - v_stepped);
BEGIN
    RETURN QUERY
    SELECT q.place, r.id, r.revision, r.definition COLLATE "default", r.progress, r.trees, record.facts, record.fact_values,
        json_build_object(
            'now', v_now,
            'arrivals', (
                SELECT coalesce(json_agg(arrival), '[]') FROM (
                    SELECT number, least(date_part('epoch', at - v_stepped), v_now) AS at, value, failure::json
                    FROM queuety.arrivals WHERE run_id = r.id ORDER BY arrivals.at, number
                ) AS arrival),
            'signals', (
                SELECT coalesce(json_agg(signal), '[]') FROM (
                    SELECT number, least(date_part('epoch', at - v_stepped), v_now) AS at, name, payload FROM queuety.signals
                    WHERE run_id = r.id AND NOT is_consumed AND number > CASE
                        WHEN q.after_signal = 0 THEN 0
                        WHEN q.report_number = coalesce((r.progress::json -> 'body' ->> 'report_number')::integer, 0) THEN q.after_signal
                        ELSE 0 END
                    ORDER BY number
                ) AS signal)
        )::text
    FROM ROWS FROM (
            json_to_recordset(requests::json) AS (id bigint, after_position integer, report_number integer, after_signal integer)
        ) WITH ORDINALITY AS q (id, after_position, report_number, after_signal, place),
        LATERAL (SELECT * FROM queuety.runs WHERE runs.id = q.id OFFSET 0) AS r,
        LATERAL (
            SELECT array_agg(fact) AS facts, array_agg(patch) AS fact_values FROM (
                SELECT fact, patch FROM queuety.history
                WHERE run_id = r.id AND position > q.after_position AND fact IS NOT NULL ORDER BY position
            ) AS in_order
        ) AS record;
END $$;

-- How much news each of these runs has had. A worker asks for the bodies whose steps it is running.
CREATE FUNCTION queuety.count_news(ids bigint[])
RETURNS TABLE (id bigint, news integer) LANGUAGE plpgsql STABLE SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN QUERY SELECT r.id, coalesce((r.progress::json -> 'body' ->> 'news')::integer, 0)
    FROM queuety.runs AS r WHERE r.id = ANY (ids);
END $$;

-- A list of RunningCall: those of a run's jobs with these numbers that are neither finished nor cancelled.
CREATE FUNCTION queuety.running_calls(run bigint, numbers integer[])
RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT coalesce(json_agg(call), '[]') FROM (
            SELECT epoch AS number, cost_units, started_at IS NOT NULL AS has_started FROM queuety.jobs
            WHERE run_id = run AND epoch = ANY (numbers) AND stop_reason IS NULL
        ) AS call);
END $$;

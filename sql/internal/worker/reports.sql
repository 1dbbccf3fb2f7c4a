-- Stores how a worker is doing, and adds what its handlers have done to this minute's figures.
CREATE FUNCTION queuety.store_report(worker bigint, own_handlers text[], report queuety.worker_report, at timestamptz)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE queuety.workers SET
        handlers = own_handlers, status = report.status, memory_bytes = report.memory_bytes, deferrals = report.deferrals,
        handlers_digest = report.handlers_digest
    WHERE id = worker;
    IF report.handler_stats IS NULL THEN
        RETURN;
    END IF;
    -- The rows are written in one order, so that two workers can't deadlock.
    INSERT INTO queuety.handler_minutes AS m
    SELECT date_trunc('minute', at), s.* FROM jsonb_to_recordset(report.handler_stats) AS s (
        handler text, completed bigint, failed bigint, total_seconds double precision,
        longest_seconds double precision, waited_seconds double precision, peak_bytes bigint)
    ORDER BY handler
    ON CONFLICT (minute, handler) DO UPDATE SET
        completed = m.completed + excluded.completed, failed = m.failed + excluded.failed,
        total_seconds = m.total_seconds + excluded.total_seconds,
        longest_seconds = greatest(m.longest_seconds, excluded.longest_seconds),
        waited_seconds = m.waited_seconds + excluded.waited_seconds,
        peak_bytes = greatest(m.peak_bytes, excluded.peak_bytes);

    INSERT INTO queuety.handler_peaks AS p (handler, hour, peak_bytes)
    SELECT handler, date_trunc('hour', at), peak_bytes FROM jsonb_to_recordset(report.handler_stats) AS s (
        handler text, peak_bytes bigint)
    WHERE peak_bytes IS NOT NULL ORDER BY handler
    ON CONFLICT (handler) DO UPDATE SET
        hour = excluded.hour, peak_bytes = excluded.peak_bytes,
        earlier_peak_bytes = CASE WHEN p.hour = excluded.hour THEN p.earlier_peak_bytes ELSE p.peak_bytes END
    WHERE p.hour <> excluded.hour OR p.peak_bytes < excluded.peak_bytes;
END $$;

-- What each of these handlers has taken on any worker: the longest time in the last hour, and its peak of memory.
-- A time is forgotten so that a job which a time budget once ruled out gets another chance.
CREATE FUNCTION queuety.read_profiles(handlers text[], at timestamptz)
RETURNS queuety.handler_profile[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT ROW(handler, max(seconds), max(bytes))::queuety.handler_profile FROM (
            SELECT handler, longest_seconds AS seconds, NULL::bigint AS bytes FROM queuety.handler_minutes
            WHERE minute > at - interval '1 hour' AND handler = ANY (handlers)
            UNION ALL
            SELECT handler, NULL, greatest(peak_bytes, earlier_peak_bytes) FROM queuety.handler_peaks
            WHERE handler = ANY (handlers)
        ) AS figures GROUP BY handler);
END $$;

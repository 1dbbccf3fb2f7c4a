-- Whether a worker whose app declares these names can fire the schedule.
CREATE FUNCTION queuety.can_fire(name text, call_format smallint, declared text[])
RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT coalesce(call_format <= 1, name = ANY (declared))
$$;

-- A buffered tick is due once the job or run that held it back has ended.
CREATE FUNCTION queuety.has_due_schedules(declared text[], at timestamptz)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM queuety.schedules WHERE NOT is_paused AND next_at <= at AND queuety.can_fire(name, call_format, declared)
    ) OR EXISTS (
        SELECT FROM queuety.schedules WHERE is_buffered AND NOT is_paused AND queuety.can_fire(name, call_format, declared)
            AND NOT queuety.is_unfinished(last_job_id, last_run_id));
END $$;

CREATE FUNCTION queuety.next_tick(declared text[], after timestamptz)
RETURNS timestamptz LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        SELECT next_at FROM queuety.schedules
        WHERE NOT is_paused AND next_at > after AND queuety.can_fire(name, call_format, declared)
        ORDER BY next_at LIMIT 1);
END $$;

CREATE TYPE queuety.due_schedule AS (
    name text, timing text, overlap text, next_at timestamptz, is_buffered boolean,
    is_busy boolean,    -- what it last dispatched is unfinished
    call text, payload text
);

-- Locks a batch of the schedules that were due at a time, leaving out those that another worker is firing.
-- The batch ends with the call that brings it to `most_bytes`.
CREATE FUNCTION queuety.lock_due_schedules(declared text[], left_out text[], at timestamptz, most integer, most_bytes bigint)
RETURNS SETOF queuety.due_schedule LANGUAGE plpgsql AS $$
DECLARE
    v_names text[];
BEGIN
    v_names := ARRAY(
        SELECT name FROM queuety.schedules
        WHERE NOT is_paused AND next_at <= at AND queuety.can_fire(name, call_format, declared) AND name <> ALL (left_out)
        ORDER BY next_at LIMIT most FOR UPDATE SKIP LOCKED);
    v_names := v_names || ARRAY(
        SELECT name FROM queuety.schedules
        WHERE is_buffered AND NOT is_paused AND queuety.can_fire(name, call_format, declared) AND name <> ALL (left_out)
            AND name <> ALL (v_names) AND NOT queuety.is_unfinished(last_job_id, last_run_id)
        LIMIT most - cardinality(v_names) FOR UPDATE SKIP LOCKED);
    -- A statement of its own, whose snapshot has what the last worker to hold these locks dispatched.
    RETURN QUERY
    SELECT name::text COLLATE "default", timing::text, overlap, next_at, is_buffered,
        overlap <> 'allow' AND queuety.is_unfinished(last_job_id, last_run_id), call, payload
    FROM (
        SELECT s.*, sum(octet_length(call) + octet_length(payload)) OVER (
            ORDER BY next_at, name ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS bytes_before
        FROM queuety.schedules AS s WHERE name = ANY (v_names)
    ) AS locked
    WHERE coalesce(bytes_before, 0) < most_bytes;
END $$;

CREATE TYPE queuety.tick AS (name text, next_at timestamptz, is_buffered boolean, job_id bigint, run_id bigint);

CREATE FUNCTION queuety.store_ticks(ticks jsonb)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE queuety.schedules AS s SET next_at = t.next_at, is_buffered = t.is_buffered,
        last_at = CASE WHEN has_fired THEN queuety.now() ELSE last_at END,
        last_job_id = CASE WHEN has_fired THEN job_id ELSE last_job_id END,
        last_run_id = CASE WHEN has_fired THEN run_id ELSE last_run_id END
    FROM (
        SELECT *, num_nonnulls(job_id, run_id) > 0 AS has_fired FROM jsonb_populate_recordset(NULL::queuety.tick, ticks)
    ) AS t
    WHERE s.name = t.name COLLATE "C";
END $$;

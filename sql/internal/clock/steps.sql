-- The database's clock can step: someone corrects it, or a replica with another clock takes over. SQL has no
-- monotonic clock to notice that by, but each worker has (worker/clock.py). It tells each exchange what time to
-- expect, and when it finds a step, it calls allow_for_step().
--
-- These functions go by the real clock. A test that moves queuety.now() is letting time pass, which is no step.

-- In seconds since 1970, with the known steps taken out.
CREATE TYPE queuety.expected_time AS (earliest double precision, latest double precision);

CREATE FUNCTION queuety.steady_seconds(at timestamptz, stepped interval)
RETURNS double precision LANGUAGE sql STABLE AS $$
    SELECT date_part('epoch', at) - date_part('epoch', stepped)
$$;

CREATE FUNCTION queuety.is_time_expected(expected queuety.expected_time, stepped interval)
RETURNS boolean LANGUAGE sql AS $$
    SELECT queuety.steady_seconds(clock_timestamp(), stepped) BETWEEN (expected).earliest AND (expected).latest
$$;

CREATE FUNCTION queuety.read_clock(
    worker bigint,
    OUT seconds double precision,
    OUT checked_at double precision,    -- when a worker last found the clock steady, on the same scale
    OUT stepped interval,
    OUT has_other_workers boolean,
    OUT calendar_lead double precision
) LANGUAGE sql AS $$
    SELECT queuety.steady_seconds(clock_timestamp(), stepped), queuety.steady_seconds(checked_at, stepped), stepped,
        EXISTS (SELECT FROM queuety.workers WHERE id IS DISTINCT FROM worker AND status <> 'stopped' AND NOT holds_permits),
        calendar_lead
    FROM queuety.clock
$$;

-- Records that a worker has just found the clock steady. Once in a quarter of a second is enough.
CREATE FUNCTION queuety.note_clock_check() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_now timestamptz := clock_timestamp();
BEGIN
    UPDATE queuety.clock SET checked_at = v_now WHERE is_the_row = (
        SELECT is_the_row FROM queuety.clock
        WHERE is_the_row AND (checked_at IS NULL OR checked_at < v_now - interval '0.25 seconds') FOR UPDATE SKIP LOCKED);
END $$;

-- Moves what is due after a length of time along with the clock, so that the length stays as it was. Times of the
-- calendar stay where they are. `cron_ticks` maps the names of schedules to their new next ticks.
--
-- Several workers may find one step. Only the first has the right `known_steps`, and the others get false.
CREATE FUNCTION queuety.allow_for_step(
    step interval, known_steps interval, moves_timers boolean, cron_ticks jsonb, read_at double precision
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    v_clock record;
    v_now timestamptz;
BEGIN
    -- This waits for the exchanges that are under way, and holds up the next ones.
    PERFORM pg_advisory_xact_lock(hashtext('queuety.limits'), 0);
    SELECT checked_at, xmin AS checked_xid INTO v_clock FROM queuety.clock WHERE stepped = known_steps FOR UPDATE;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    v_now := queuety.now();
    -- The clock counts as checked only up to the reading that showed this step, since it may have stepped again.
    UPDATE queuety.clock SET stepped = stepped + step, checked_at = to_timestamp(read_at + date_part('epoch', known_steps));

    -- A lease may have been renewed before the step or after it, so each starts afresh.
    UPDATE queuety.workers SET lease_until = least(v_now + lease, CASE WHEN status = 'stopped' THEN lease_until + step END);
    UPDATE queuety.recovery SET ended_at = least(ended_at + step, v_now);
    UPDATE queuety.reservations SET made_at = made_at + step, expires_at = expires_at + step;
    UPDATE queuety.limits SET paused_until = paused_until + step WHERE isfinite(paused_until);

    IF moves_timers THEN
        UPDATE queuety.schedules SET next_at = least(
            next_at + step, v_now + (timing ->> 'every')::double precision * interval '1 second')
        WHERE timing ? 'every';
        UPDATE queuety.schedules SET next_at = (cron_ticks ->> name)::timestamptz WHERE cron_ticks ? name;
        INSERT INTO queuety.clock_steps (step, checked_at, checked_xid, found_at, found_xid) VALUES (
            step, least(v_now, v_clock.checked_at + step + (v_now - clock_timestamp())), v_clock.checked_xid,
            v_now, pg_current_xact_id()::xid);
        PERFORM queuety.move_timers();
    END IF;
    PERFORM queuety.notify_due(0);
    RETURN true;
END $$;

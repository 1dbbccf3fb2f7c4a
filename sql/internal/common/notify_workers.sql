-- Sends workers a hint. They would find the same by polling, only later. The kinds, and their details, are:
--   'j'  Jobs are pending from this place on. Place 0 covers every lane, so workers look again at those that they skip.
--   'f'  Units were freed in the scopes with these digests.
--   't'  Something is due in this many seconds.
CREATE FUNCTION queuety.notify_workers(kind text, detail text, sender bigint DEFAULT 0)
RETURNS void LANGUAGE sql AS $$
    SELECT pg_notify('queuety.work', kind || ' ' || detail || ' ' || sender::text)
$$;

-- Whatever is due after the next poll needs no hint.
CREATE FUNCTION queuety.notify_due(seconds double precision)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF seconds < 2 THEN
        PERFORM queuety.notify_workers('t', round(greatest(seconds, 0)::numeric, 3)::text);
    END IF;
END $$;

-- A hint for result() and stream(): something happened to 'jobs' or 'runs' in this range of ids.
CREATE FUNCTION queuety.notify_waiters(kind text, lowest bigint, highest bigint)
RETURNS void LANGUAGE sql AS $$
    SELECT pg_notify('queuety.done', kind || ' ' || lowest::text || ' ' || highest::text)
$$;

-- A notification wakes every listening connection, so an exchange sends none that nobody would hear. Who
-- listens for endings shares this lock. It is kept until commit, so a new listener gets it only once it
-- can see what it was not told. That is also why a caller's transaction, which may stay open, never asks.
CREATE FUNCTION queuety.may_have_waiters(in_exchange boolean)
RETURNS boolean LANGUAGE sql AS $$
    SELECT CASE WHEN in_exchange THEN NOT pg_try_advisory_xact_lock(hashtext('queuety.waiters'), 0) ELSE true END
$$;

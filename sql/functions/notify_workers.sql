-- Hints for workers; polling alone stays correct. 'j PLACE': jobs are pending, from that place in
-- line on. 'f 0': limited units were freed. 't SECONDS': something is due then.
CREATE OR REPLACE FUNCTION queuety.notify_workers(kind text, detail text, sender bigint DEFAULT 0)
RETURNS void LANGUAGE sql AS $$
    SELECT pg_notify('queuety.work', kind || ' ' || detail || ' ' || sender::text)
$$;

-- Whatever is due after the next poll needs no hint.
CREATE OR REPLACE FUNCTION queuety.notify_due(seconds double precision)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF seconds < 2 THEN
        PERFORM queuety.notify_workers('t', round(greatest(seconds, 0)::numeric, 3)::text);
    END IF;
END $$;

-- A hint for result() and stream(): something happened to 'jobs' or 'runs' in this range of ids.
CREATE OR REPLACE FUNCTION queuety.notify_waiters(kind text, lowest bigint, highest bigint)
RETURNS void LANGUAGE sql AS $$
    SELECT pg_notify('queuety.done', kind || ' ' || lowest::text || ' ' || highest::text)
$$;

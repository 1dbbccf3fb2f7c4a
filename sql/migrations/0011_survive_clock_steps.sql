-- What the workers have found out about the database's clock. It has one row. See sql/internal/clock/.
CREATE TABLE queuety.clock (
    calendar_lead double precision,     -- the seconds by which the steady clock was last seen ahead of a worker's calendar
    is_the_row boolean PRIMARY KEY DEFAULT true CHECK (is_the_row),
    stepped interval NOT NULL DEFAULT '0',  -- the sum of all its steps; a step back is negative
    checked_at timestamptz                  -- when a worker last found it steady
) WITH (fillfactor = 10);
INSERT INTO queuety.clock DEFAULT VALUES;

-- Steps that the timers of jobs and runs are still being moved for, a batch at a time.
CREATE TABLE queuety.clock_steps (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    step interval NOT NULL,
    -- The step came between a worker's last check and the transaction that found it. The times are by the new clock.
    checked_at timestamptz NOT NULL,
    checked_xid xid NOT NULL,
    found_at timestamptz NOT NULL,
    found_xid xid NOT NULL,
    last_job_id bigint NOT NULL DEFAULT 0,
    last_run_id bigint NOT NULL DEFAULT 0
);

-- The time that a job's dispatch asked for with run_at=. Unlike a delay, it doesn't move with the clock.
ALTER TABLE queuety.jobs ADD COLUMN requested_run_at timestamptz;

-- The most memory that a handler's jobs took in the last two hours in which any ran, however long ago those were.
CREATE TABLE queuety.handler_peaks (
    handler text PRIMARY KEY,
    hour timestamptz NOT NULL,
    peak_bytes bigint NOT NULL CHECK (peak_bytes >= 0),
    earlier_peak_bytes bigint CHECK (earlier_peak_bytes >= 0)
) WITH (fillfactor = 50);
INSERT INTO queuety.handler_peaks
SELECT DISTINCT ON (handler) handler, date_trunc('hour', minute), max(peak_bytes),
    lag(max(peak_bytes)) OVER (PARTITION BY handler ORDER BY date_trunc('hour', minute))
FROM queuety.handler_minutes WHERE peak_bytes >= 0
GROUP BY 1, 2 ORDER BY 1, 2 DESC;

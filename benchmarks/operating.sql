-- A large installation, written straight into the tables. Run 1 is a real run, which the others copy.
-- The settings `fill.jobs` and `fill.runs` give the sizes.

INSERT INTO queuety.runs (id, definition, status, progress, initial_state, state, step_name, finished_at, error, tags)
SELECT nextval('queuety.run_ids'), definition, CASE WHEN n % 1000 = 0 THEN 'failed' ELSE status END, progress,
    initial_state, state, step_name, finished_at, CASE WHEN n % 1000 = 0 THEN 'It failed.' END,
    jsonb_build_object('tenant', 't' || n % 1000)
FROM queuety.runs, generate_series(2, current_setting('fill.runs')::integer) AS n WHERE id = 1;

INSERT INTO queuety.history
SELECT r.id, h.at, h.position, h.transition, h.kind, h.step_name, h.resume, h.patch
FROM queuety.runs AS r, queuety.history AS h WHERE h.run_id = 1 AND r.id > 1;

-- One in a thousand is buried, and one in ten is a run's.
INSERT INTO queuety.finished_jobs (
    id, created_at, started_at, finished_at, cost_units, rate_units, timeout, max_attempts, attempts, priority, status,
    handler, queue, payload, concurrency_group, error, run_id, epoch)
SELECT nextval('queuety.job_ids'), now(), now(), now(), 1, 1, 300, 3, 1, 2,
    CASE WHEN n % 1000 = 1 THEN 'buried' ELSE 'completed' END, 'nothing', 'default', '{"n":' || n || '}',
    'tenant:' || n % 1000, CASE WHEN n % 1000 = 1 THEN 'ValueError: no' END, CASE WHEN n % 10 = 0 THEN n / 10 END, 1
FROM generate_series(1, current_setting('fill.jobs')::integer) AS n;

-- Most wait in one lane. A fifth belong to a thousand tenants, and one in fifty is not due.
INSERT INTO queuety.jobs (
    created_at, cost_units, rate_units, timeout, max_attempts, priority, status, handler, queue, payload,
    concurrency_group, run_at)
SELECT now(), 1, 1, 300, 3, 2, CASE WHEN n % 50 = 1 THEN 'scheduled' ELSE 'pending' END, 'nothing',
    CASE WHEN n % 5 = 0 THEN 'providers' ELSE 'default' END, '{"n":' || n || '}',
    CASE WHEN n % 5 = 0 THEN 'tenant:' || n / 5 % 1000 END, CASE WHEN n % 50 = 1 THEN now() + interval '1 day' END
FROM generate_series(1, current_setting('fill.jobs')::integer) AS n;

INSERT INTO queuety.handler_minutes
SELECT date_trunc('minute', now()) - minute * interval '1 minute', 'handler' || handler, 100, 1, 50, 2, 10, 1000000
FROM generate_series(1, 1440) AS minute, generate_series(1, 20) AS handler;

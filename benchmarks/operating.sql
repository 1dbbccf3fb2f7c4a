-- A large installation, written straight into the tables. Run 1 is a real run, which the others copy.
-- The settings `fill.jobs`, `fill.runs` and `fill.accounts` give the sizes. The ledger has as many rows as there are jobs.

INSERT INTO queuety.runs (id, definition, status, progress, initial_state, state, step_name, finished_at, error, tags)
SELECT nextval('queuety.run_ids'), definition, CASE WHEN n % 1000 = 0 THEN 'failed' ELSE status END, progress,
    initial_state, state, step_name, finished_at, CASE WHEN n % 1000 = 0 THEN 'It failed.' END,
    jsonb_build_object('tenant', 't' || n % 1000)
FROM queuety.runs, generate_series(2, current_setting('fill.runs')::integer) AS n WHERE id = 1;

-- Run 3 is the top of a tree of 1,000 runs.
UPDATE queuety.runs SET parent_id = CASE WHEN id < 100 THEN 3 ELSE id / 10 - 6 END, root_id = 3 WHERE id BETWEEN 4 AND 1002;

INSERT INTO queuety.history
SELECT r.id, h.at, h.position, h.transition, h.kind, h.step_name, h.resume, h.patch
FROM queuety.runs AS r, queuety.history AS h WHERE h.run_id = 1 AND r.id > 1;

-- One in a thousand is buried, and one in ten is a run's.
INSERT INTO queuety.finished_jobs (
    id, created_at, started_at, finished_at, cost_units, rate_units, timeout, max_attempts, attempts, priority, status,
    handler, queue, payload, concurrency_group, error, run_id, epoch, account)
SELECT nextval('queuety.job_ids'), now(), now(), now(), 1, 1, 300, 3, 1, 2,
    CASE WHEN n % 1000 = 1 THEN 'buried' ELSE 'completed' END, 'nothing', 'default', '{"n":' || n || '}',
    'tenant:' || n % current_setting('fill.accounts')::integer, CASE WHEN n % 1000 = 1 THEN 'ValueError: no' END, CASE WHEN n % 10 = 0 THEN n / 10 END, 1,
    CASE WHEN n % 10 <> 0 THEN 'tenant:' || n % current_setting('fill.accounts')::integer END
FROM generate_series(1, current_setting('fill.jobs')::integer) AS n;

-- Most wait in one lane. A fifth belong to the tenants, and one in fifty is not due.
INSERT INTO queuety.jobs (
    created_at, cost_units, rate_units, timeout, max_attempts, priority, status, handler, queue, payload,
    concurrency_group, run_at)
SELECT now(), 1, 1, 300, 3, 2, CASE WHEN n % 50 = 1 THEN 'scheduled' ELSE 'pending' END, 'nothing',
    CASE WHEN n % 5 = 0 THEN 'providers' ELSE 'default' END, '{"n":' || n || '}',
    CASE WHEN n % 5 = 0 THEN 'tenant:' || n / 5 % current_setting('fill.accounts')::integer END,
    CASE WHEN n % 50 = 1 THEN now() + interval '1 day' END
FROM generate_series(1, current_setting('fill.jobs')::integer) AS n;

-- Each tenant has a schedule, and a line of five jobs under a key. A buried job holds one key in a hundred.
INSERT INTO queuety.schedules (name, timing, target, overlap, next_at)
SELECT 'digest:tenant:' || n, '{"every": 86400}', 'nothing', 'allow', now() + interval '1 day'
FROM generate_series(1, current_setting('fill.accounts')::integer) AS n;

INSERT INTO queuety.jobs (created_at, cost_units, rate_units, timeout, max_attempts, priority, status, handler, queue, payload, order_key)
SELECT now(), 1, 1, 300, 3, 2, 'in_line', 'nothing', 'events', '{"n":0}', 'key:tenant:' || n
FROM generate_series(1, 5), generate_series(1, current_setting('fill.accounts')::integer) AS n;

WITH holders AS (
    UPDATE queuety.finished_jobs SET order_key = 'key:tenant:' || id / 100 WHERE status = 'buried' AND id / 1000 % 10 = 0
    RETURNING order_key, id
)
INSERT INTO queuety.order_keys SELECT * FROM holders;

INSERT INTO queuety.handler_minutes
SELECT date_trunc('minute', now()) - minute * interval '1 minute', 'handler' || handler, 100, 1, 50, 2, 10, 1000000
FROM generate_series(1, 1440) AS minute, generate_series(1, 20) AS handler;

-- The ledger covers 30 days. Half of it belongs to tenant:0, and one charge in ten is a run's.
INSERT INTO queuety.charges (id, at, amount, job_id, run_id, root_id, is_settled, account, labels)
SELECT nextval('queuety.charge_ids'), now() - (size - n) * interval '30 days' / size, n % 100, n, run, run, n % 1000 <> 0,
    'tenant:' || CASE WHEN n % 2 = 0 THEN 0 ELSE n / 2 % current_setting('fill.accounts')::integer END,
    jsonb_build_object('model', 'model-' || n % 3, 'input_tokens', (n % 5000)::text)
FROM CAST(current_setting('fill.jobs') AS integer) AS size, generate_series(1, size) AS n,
    LATERAL (SELECT CASE WHEN n % 10 = 0 THEN n / 10 END AS run) AS of_run;

INSERT INTO queuety.accounts (name, meter_id)
SELECT account, nextval('queuety.run_ids') FROM queuety.charges GROUP BY account;

INSERT INTO queuety.meters (id, spend)
SELECT meter_id, sum(amount) FROM queuety.accounts JOIN queuety.charges ON account = name GROUP BY meter_id
UNION ALL SELECT run_id, sum(amount) FROM queuety.charges WHERE run_id > 1 GROUP BY run_id;

INSERT INTO queuety.account_readings (meter_id, at, spend, unsettled, credit)
SELECT meter_id, quarter, sum(sum(amount)) OVER (PARTITION BY meter_id ORDER BY quarter) - sum(amount), 0, 0
FROM queuety.accounts JOIN queuety.charges ON account = name, date_bin('15 minutes', at, timestamptz 'epoch') AS quarter
GROUP BY meter_id, quarter;

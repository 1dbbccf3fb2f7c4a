-- Whose work it is ---------------------------------------------------------------------------------

-- parent_run_id is the run that a plain job belongs to: the one whose handler dispatched it, or dispatched
-- the job that did. A run's own job has run_id instead, and has an account only if it names its own.
-- is_cleanup marks a plain job that follows from a compensation or a hook.
ALTER TABLE queuety.jobs ADD account text COLLATE "C", ADD tags jsonb, ADD parent_run_id bigint, ADD is_cleanup boolean,
    ADD is_counted boolean;     -- its cost has been added to the trees of its parent run
ALTER TABLE queuety.finished_jobs ADD account text COLLATE "C", ADD tags jsonb, ADD parent_run_id bigint, ADD is_cleanup boolean;
ALTER TABLE queuety.runs ADD account text COLLATE "C";
-- A key outlives its run, so it gets the run's owner when that is deleted. It can then still be erased.
ALTER TABLE queuety.workflow_dispatch_keys ADD account text COLLATE "C", ADD tags jsonb;
CREATE INDEX jobs_of_parent_run ON queuety.jobs (parent_run_id) WHERE parent_run_id IS NOT NULL;
CREATE INDEX finished_jobs_of_parent_run ON queuety.finished_jobs (parent_run_id)
    WHERE parent_run_id IS NOT NULL AND status = 'buried';

-- The ledger ---------------------------------------------------------------------------------------

ALTER TABLE queuety.charges RENAME TO old_charges;
CREATE SEQUENCE queuety.charge_ids MAXVALUE 9007199254740991;
SELECT setval('queuety.charge_ids', max(id)) FROM queuety.old_charges;

-- One row for each charge. A row outlives its job and its run, so it has its own copy of whose it is.
-- A settle changes no indexed column, so its update is HOT.
CREATE TABLE queuety.charges (
    id bigint NOT NULL,
    at timestamptz NOT NULL,
    amount bigint NOT NULL CHECK (amount >= 0),
    job_id bigint,
    run_id bigint,
    root_id bigint,
    is_settled boolean NOT NULL,
    is_erased boolean,
    account text COLLATE "C",
    labels jsonb,
    tags jsonb
) WITH (fillfactor = 90);

-- 0.1.0 did not store whether a charge was settled. Its amounts can no longer change, so they count as settled.
INSERT INTO queuety.charges (id, at, amount, job_id, run_id, root_id, is_settled, tags)
SELECT c.id, c.at, c.amount, c.job_id, c.run_id, coalesce(r.root_id, c.run_id), true, r.tags
FROM queuety.old_charges AS c LEFT JOIN queuety.runs AS r ON r.id = c.run_id;
DROP TABLE queuety.old_charges;

ALTER TABLE queuety.charges ADD PRIMARY KEY (id);
CREATE INDEX charges_by_time ON queuety.charges (at);
CREATE INDEX charges_of_job ON queuety.charges (job_id);
CREATE INDEX charges_of_run ON queuety.charges (run_id) WHERE run_id IS NOT NULL;
CREATE INDEX charges_of_account ON queuety.charges (account, at) WHERE account IS NOT NULL;

-- A charge whose amount may still come down. It is open only while its holder's row is in `jobs`, with this
-- claim if it has one, so a process that dies needs to close nothing.
CREATE TABLE queuety.open_charges (
    id bigint PRIMARY KEY,
    amount bigint NOT NULL,
    made_at timestamptz NOT NULL,
    holder_id bigint NOT NULL,
    claim bigint,
    is_stalled boolean NOT NULL DEFAULT false,  -- whoever could settle it is waiting for room for another charge
    meter_ids bigint[] NOT NULL,
    awaited_jobs bigint[],                      -- whoever could settle it is waiting for the results of these
    awaited_runs bigint[]
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000,
        autovacuum_vacuum_cost_delay = 0, vacuum_truncate = false);

-- Meters -------------------------------------------------------------------------------------------

-- A meter holds the sum of the ledger for one run, tree or account, and goes on holding it after a purge.
ALTER TABLE queuety.meters
    ADD unsettled bigint NOT NULL DEFAULT 0,
    ADD inherited bigint NOT NULL DEFAULT 0,        -- in a fork: what its source had spent, which counts against its limits
    ADD has_waiters boolean NOT NULL DEFAULT false; -- a charge waits for room here, so a settle must notify

-- 0.1.0 counted what a fork inherited as spend of the fork, and of the fork's own tree.
WITH forks AS (
    UPDATE queuety.meters AS m SET spend = own.spend, inherited = m.spend - own.spend
    FROM (
        SELECT r.id, coalesce(sum(c.amount), 0) AS spend
        FROM queuety.runs AS r JOIN queuety.meters USING (id) LEFT JOIN queuety.charges AS c ON c.run_id = r.id GROUP BY r.id
    ) AS own
    WHERE m.id = own.id AND m.spend > own.spend
    RETURNING m.id, m.inherited
)
UPDATE queuety.meters AS m SET spend = m.spend - forks.inherited, inherited = forks.inherited
FROM forks JOIN queuety.trees AS t ON t.run_id = forks.id WHERE m.id = t.id;

-- Accounts -----------------------------------------------------------------------------------------

-- An account has a row from its first charge or credit. Its meter's id comes from the same sequence as those
-- of runs and trees.
CREATE TABLE queuety.accounts (
    name text COLLATE "C" PRIMARY KEY,
    meter_id bigint NOT NULL UNIQUE,
    credit bigint NOT NULL DEFAULT 0 CHECK (credit >= 0)
);

-- An account's totals at the start of each recent quarter of an hour in which it was charged or credited. Every
-- period of every time zone starts on a quarter of an hour, so what a period holds is the account's total less
-- the period's first reading. That takes one lookup, also after the allowance has changed or the ledger is purged.
CREATE TABLE queuety.account_readings (
    meter_id bigint NOT NULL,
    at timestamptz NOT NULL,
    spend bigint NOT NULL,
    unsettled bigint NOT NULL,
    credit bigint NOT NULL,
    PRIMARY KEY (meter_id, at)
);
CREATE INDEX account_readings_expiry ON queuety.account_readings (at);

CREATE TABLE queuety.credit_keys (
    account text COLLATE "C" NOT NULL,
    idempotency_key text COLLATE "C" NOT NULL,
    PRIMARY KEY (account, idempotency_key)
);

-- A pattern is stored without its star.
CREATE TABLE queuety.allowances (
    name text COLLATE "C" NOT NULL,
    is_pattern boolean NOT NULL,
    is_declared boolean NOT NULL,   -- by an app, as opposed to set by set_allowance
    amount bigint NOT NULL CHECK (amount >= 0),
    per text CHECK (per IN ('day', 'week', 'month')),
    timezone text NOT NULL,
    PRIMARY KEY (is_pattern, name, is_declared)
);

-- Streams ------------------------------------------------------------------------------------------

-- The claim that emitted a chunk, and how many it had emitted before. They keep a chunk that is sent again,
-- after a lost connection, from being stored twice.
ALTER TABLE queuety.chunks ADD claim bigint, ADD number bigint;

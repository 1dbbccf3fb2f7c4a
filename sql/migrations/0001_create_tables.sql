-- Users' values are JSON held as text. jsonb would reorder keys and refuse NUL, and SQL never looks
-- inside them. Priorities count up from 0, the most urgent, so that index order is serving order.

-- Every statement reads the time here, so that tests can move it.
CREATE FUNCTION queuety.now() RETURNS timestamptz
LANGUAGE sql VOLATILE AS $$ SELECT clock_timestamp() $$;

-- Jobs ---------------------------------------------------------------------------------------------

CREATE TABLE queuety.handlers (
    name text COLLATE "C" PRIMARY KEY,
    options jsonb NOT NULL,     -- with every default filled in; may hold templates
    is_templated boolean NOT NULL,
    defaults text NOT NULL,     -- the default arguments that its templates read
    is_step boolean NOT NULL
);

-- Gives ids, and a new place in line to a job that becomes pending again.
CREATE SEQUENCE queuety.job_ids;
CREATE SEQUENCE queuety.claims;

-- Unfinished jobs only: a finished one moves to finished_jobs.
CREATE TABLE queuety.jobs (
    id bigint PRIMARY KEY DEFAULT nextval('queuety.job_ids'),
    created_at timestamptz NOT NULL DEFAULT queuety.now(),
    cost_units bigint NOT NULL,
    rate_units bigint NOT NULL,
    timeout double precision NOT NULL,
    max_attempts integer NOT NULL,
    attempts integer NOT NULL DEFAULT 0,
    priority smallint NOT NULL,
    is_suspect boolean NOT NULL DEFAULT false,  -- it may be what kills its workers
    -- scheduled: not due. blocked: waits for after_id. unfilled: its templates need a worker.
    -- oversized: needs more than a whole budget or rate. Only a pending job can be claimed.
    status text COLLATE "C" NOT NULL,
    handler text COLLATE "C" NOT NULL,
    queue text COLLATE "C" NOT NULL,
    payload text NOT NULL,
    worker_id bigint,
    claim bigint,               -- never repeats, unlike attempts: it fences the job's outcome
    started_at timestamptz,
    concurrency_group text COLLATE "C",
    concurrency_limit integer,
    run_id bigint,
    epoch integer,              -- which visit to a step of its run made it
    index integer,
    role text,
    step_name text,
    place bigint,
    run_at timestamptz,
    backoff text,
    losses integer,             -- how often its worker died under it
    stop_reason text,           -- cancelled while processing: it holds its units until it has stopped
    after_id bigint,
    unique_key text COLLATE "C",
    error text,
    traceback text,
    trace text
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000,
        autovacuum_vacuum_cost_delay = 0, vacuum_truncate = false);

-- A lane holds jobs that are admitted alike, so one look at its head speaks for a backlog of any
-- depth. It is one value because a btree scan stops exactly only at a single column's bound.
CREATE FUNCTION queuety.lane_key(
    queue text, priority smallint, concurrency_group text, handler text, concurrency_limit integer,
    is_suspect boolean
) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT queue || E'\x01' || priority::text || coalesce(concurrency_group, '') || E'\x01'
        || hashtextextended(handler, coalesce(concurrency_limit, 0) * 2::bigint + is_suspect::integer)::text
$$;

CREATE INDEX jobs_pending ON queuety.jobs (
    queuety.lane_key(queue, priority, concurrency_group, handler, concurrency_limit, is_suspect) COLLATE "C",
    coalesce(place, id)
) WHERE status = 'pending';
CREATE INDEX jobs_processing ON queuety.jobs (worker_id, claim) WHERE status = 'processing';
-- Every statement that writes a job opens every index, so the statuses that wait aside share one.
CREATE INDEX jobs_aside ON queuety.jobs (status, run_at, id) WHERE status IN ('scheduled', 'unfilled', 'oversized');
CREATE INDEX jobs_after ON queuety.jobs (after_id) WHERE after_id IS NOT NULL;
CREATE INDEX jobs_of_run ON queuety.jobs (run_id) WHERE run_id IS NOT NULL;
CREATE UNIQUE INDEX jobs_unique ON queuety.jobs (handler, unique_key)
    WHERE unique_key IS NOT NULL AND stop_reason IS NULL;

CREATE TABLE queuety.finished_jobs (
    id bigint PRIMARY KEY,
    created_at timestamptz NOT NULL,
    finished_at timestamptz NOT NULL,
    cost_units bigint NOT NULL,
    rate_units bigint NOT NULL,
    timeout double precision NOT NULL,
    max_attempts integer NOT NULL,
    attempts integer NOT NULL,
    priority smallint NOT NULL,
    status text COLLATE "C" NOT NULL,   -- completed, buried or cancelled
    handler text COLLATE "C" NOT NULL,
    queue text COLLATE "C" NOT NULL,
    payload text NOT NULL,
    started_at timestamptz,
    result text,
    concurrency_group text COLLATE "C",
    concurrency_limit integer,
    run_id bigint,
    epoch integer,
    index integer,
    role text,
    step_name text,
    backoff text,
    after_id bigint,
    unique_key text COLLATE "C",
    error text,
    traceback text,
    trace text
);
CREATE INDEX finished_jobs_of_run ON queuety.finished_jobs (run_id, epoch) WHERE run_id IS NOT NULL;
CREATE INDEX finished_jobs_expiry ON queuety.finished_jobs (finished_at)
    WHERE status = 'completed' AND run_id IS NULL;
CREATE INDEX finished_jobs_unsuccessful ON queuety.finished_jobs (status, id) WHERE status <> 'completed';

-- Workers ------------------------------------------------------------------------------------------

CREATE TABLE queuety.workers (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    host text NOT NULL,
    pid integer NOT NULL,
    queues text[],
    handlers text[] NOT NULL,
    concurrency integer NOT NULL,
    started_at timestamptz NOT NULL DEFAULT queuety.now(),
    lease interval NOT NULL,
    lease_until timestamptz NOT NULL,
    backend_pid integer,                        -- of the connection that it claims on
    connection integer NOT NULL DEFAULT 0,      -- counts reconnections, to fence an abandoned exchange
    claim_floor bigint NOT NULL DEFAULT 0,      -- no job that it holds, now or later, has a lower claim
    status text NOT NULL DEFAULT 'working' CHECK (status IN ('working', 'draining', 'stopped')),
    memory_bytes bigint,
    deferrals jsonb NOT NULL DEFAULT '{}'       -- handler: [reason, detail] for what it can't start now
) WITH (fillfactor = 30, autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 500);

-- When a worker first found the database back. Recovery empties an unlogged table, and so does a failover;
-- the server's own start time comes before recovery, and stays as it is when only a backend crashes.
CREATE UNLOGGED TABLE queuety.recovery (ended_at timestamptz NOT NULL);
INSERT INTO queuety.recovery VALUES ('epoch');

CREATE TABLE queuety.handler_minutes (
    minute timestamptz NOT NULL,
    handler text COLLATE "C" NOT NULL,
    completed bigint NOT NULL,
    failed bigint NOT NULL,
    total_seconds double precision NOT NULL,
    longest_seconds double precision NOT NULL,
    waited_seconds double precision NOT NULL,
    peak_bytes bigint,
    PRIMARY KEY (minute, handler)
) WITH (fillfactor = 50);

-- Limits -------------------------------------------------------------------------------------------

-- A scope is 'queue:NAME', 'group:NAME' or 'handler:NAME'. A pattern is stored without its star.
CREATE TABLE queuety.limits (
    scope text COLLATE "C" NOT NULL,
    is_pattern boolean NOT NULL,
    declared_budget bigint CHECK (declared_budget > 0),
    live_budget bigint CHECK (live_budget > 0),
    declared_rate bigint CHECK (declared_rate > 0),
    declared_per double precision CHECK (declared_per > 0),
    live_rate bigint CHECK (live_rate > 0),
    live_per double precision CHECK (live_per > 0),
    paused_until timestamptz,
    PRIMARY KEY (is_pattern, scope)
);

-- One row for each claim that started work under a rate. With the running total, a window's sum
-- takes two lookups however many starts it holds.
CREATE TABLE queuety.rate_starts (
    scope text COLLATE "C" NOT NULL,
    at timestamptz NOT NULL,
    units bigint NOT NULL,
    total numeric NOT NULL,
    expires_at timestamptz NOT NULL,
    PRIMARY KEY (scope, at, total)
);
CREATE INDEX rate_starts_expiry ON queuety.rate_starts (expires_at);

-- Each worker keeps one place in the line for a scope's units, so that none can hog the scope.
CREATE TABLE queuety.reservations (
    scope text COLLATE "C" NOT NULL,
    worker_id bigint NOT NULL,
    job_id bigint NOT NULL,
    priority smallint NOT NULL,
    cost_units bigint NOT NULL,
    rate_units bigint NOT NULL,
    made_at timestamptz NOT NULL,
    expires_at timestamptz NOT NULL,
    PRIMARY KEY (scope, worker_id)
) WITH (fillfactor = 50);

-- Runs ---------------------------------------------------------------------------------------------

CREATE TABLE queuety.definitions (
    hash text COLLATE "C" PRIMARY KEY,
    name text NOT NULL,
    version text,
    is_machine boolean NOT NULL,
    limits jsonb NOT NULL,
    document text NOT NULL
);

CREATE SEQUENCE queuety.run_ids;

-- Workflow runs and machines. No index has a column that a step changes, so a step's update is HOT.
CREATE TABLE queuety.runs (
    id bigint PRIMARY KEY,
    revision bigint NOT NULL DEFAULT 0,         -- fences every move
    created_at timestamptz NOT NULL DEFAULT queuety.now(),
    updated_at timestamptz NOT NULL DEFAULT queuety.now(),
    definition text COLLATE "C" NOT NULL,
    status text COLLATE "C" NOT NULL,
    progress text NOT NULL,
    initial_state text NOT NULL,
    state text,                                 -- NULL until it differs from initial_state
    step_name text,
    finished_at timestamptz,
    wake_at timestamptz,
    deadline_at timestamptz,
    parent_id bigint,
    root_id bigint,                             -- NULL in a root
    trees bigint[],                             -- those that it counts against, outermost first
    result text,                                -- a child's final state less what it inherited
    error text,
    idempotency_key text,
    tags jsonb,
    trace text
) WITH (fillfactor = 70);
CREATE INDEX runs_due ON queuety.runs (least(wake_at, deadline_at))
    WHERE least(wake_at, deadline_at) IS NOT NULL;
CREATE INDEX runs_children ON queuety.runs (parent_id) WHERE parent_id IS NOT NULL;
CREATE INDEX runs_of_root ON queuety.runs (root_id) WHERE root_id IS NOT NULL;
CREATE INDEX runs_finished ON queuety.runs (finished_at) WHERE finished_at IS NOT NULL;
CREATE INDEX runs_tags ON queuety.runs USING gin (tags jsonb_path_ops) WHERE tags IS NOT NULL;

-- A key outlives its run.
CREATE TABLE queuety.workflow_dispatch_keys (
    idempotency_key text COLLATE "C" PRIMARY KEY,
    workflow_id bigint NOT NULL,
    created_at timestamptz NOT NULL DEFAULT queuety.now()
);

CREATE TABLE queuety.trees (
    id bigint PRIMARY KEY,
    run_id bigint NOT NULL,
    root_id bigint NOT NULL,
    max_tree_cost_units bigint,
    max_tree_spend bigint,
    max_tree_workflows bigint,
    cost_units bigint NOT NULL DEFAULT 0,
    held_units bigint NOT NULL DEFAULT 0,       -- of work that is under way
    workflows bigint NOT NULL DEFAULT 0
) WITH (fillfactor = 50);
CREATE INDEX trees_of_root ON queuety.trees (root_id);

-- Descendants that were counted in their trees ahead of a caller's commit.
CREATE TABLE queuety.uncommitted_descendants (
    transaction xid8 NOT NULL,
    trees bigint[] NOT NULL,
    workflows bigint NOT NULL
);

CREATE TABLE queuety.history (
    run_id bigint NOT NULL,
    at timestamptz NOT NULL,
    position integer NOT NULL,
    transition integer NOT NULL,                -- how many the run had made, this one included
    kind text NOT NULL,
    step_name text,
    resume text,                                -- on a transition: what a fork from here starts with
    patch text,                                 -- what was merged into the state
    forgotten text,
    detail text,
    refused_output text,
    PRIMARY KEY (run_id, position)
);

CREATE TABLE queuety.signals (
    run_id bigint NOT NULL,
    number integer NOT NULL,
    is_consumed boolean NOT NULL,
    at timestamptz NOT NULL,
    name text NOT NULL,
    payload text NOT NULL,
    idempotency_key text COLLATE "C",
    PRIMARY KEY (run_id, number)
);
CREATE INDEX signals_unconsumed ON queuety.signals (run_id, number) WHERE NOT is_consumed;
CREATE UNIQUE INDEX signals_keys ON queuety.signals (run_id, idempotency_key)
    WHERE idempotency_key IS NOT NULL;

-- What one run does to another waits here, so that no transaction waits for a second run's row.
CREATE TABLE queuety.inbox (
    run_id bigint NOT NULL,
    id bigint GENERATED ALWAYS AS IDENTITY,
    kind text NOT NULL CHECK (kind IN ('ended', 'cancel', 'cancel_tree', 'nudge')),
    epoch integer,
    other_id bigint,
    other_status text,
    PRIMARY KEY (run_id, id)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000);

CREATE TABLE queuety.waits (
    waiter_id bigint NOT NULL,
    run_id bigint NOT NULL,
    epoch integer NOT NULL,
    status text NOT NULL CHECK (status IN ('new', 'armed', 'told')),
    PRIMARY KEY (run_id, waiter_id)
);
CREATE INDEX waits_of_waiter ON queuety.waits (waiter_id);
CREATE INDEX waits_new ON queuety.waits (run_id) WHERE status = 'new';

-- What handlers store ------------------------------------------------------------------------------

-- What a run or a tree has spent; their ids come from one sequence. It is apart from their rows so that
-- a charge never waits for a move, which a caller's transaction, or the handler's own, may hold open.
CREATE TABLE queuety.meters (
    id bigint PRIMARY KEY,
    spend bigint NOT NULL
) WITH (fillfactor = 50);

CREATE TABLE queuety.charges (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    job_id bigint NOT NULL,
    run_id bigint,
    amount bigint NOT NULL,
    at timestamptz NOT NULL DEFAULT queuety.now()
);
CREATE INDEX charges_of_job ON queuety.charges (job_id);
CREATE INDEX charges_of_run ON queuety.charges (run_id) WHERE run_id IS NOT NULL;

-- The owner is a run for 'run_artifact', and otherwise a job.
CREATE TABLE queuety.attachments (
    owner_id bigint NOT NULL,
    kind text NOT NULL CHECK (kind IN ('checkpoint', 'progress', 'job_artifact', 'run_artifact')),
    name text COLLATE "C" NOT NULL,
    value text NOT NULL,
    PRIMARY KEY (owner_id, kind, name)
);

CREATE TABLE queuety.chunks (
    stream_id bigint NOT NULL,                  -- the root run's id, or a lone job's id negated
    id bigint GENERATED ALWAYS AS IDENTITY,
    job_id bigint NOT NULL,
    run_id bigint,
    step_name text,
    index integer,
    attempt integer NOT NULL,
    data text NOT NULL,
    PRIMARY KEY (stream_id, id)
);
CREATE INDEX chunks_of_run ON queuety.chunks (run_id, id) WHERE run_id IS NOT NULL;

CREATE TABLE queuety.schedules (
    name text COLLATE "C" PRIMARY KEY,
    timing jsonb NOT NULL,
    target text NOT NULL,
    overlap text NOT NULL,
    next_at timestamptz NOT NULL,
    is_buffered boolean NOT NULL DEFAULT false,
    last_at timestamptz,
    last_job_id bigint,
    last_run_id bigint
);

-- lz4 compresses large values several times faster than the default, where the server has it.
DO $$
BEGIN
    ALTER TABLE queuety.jobs ALTER payload SET COMPRESSION lz4;
    ALTER TABLE queuety.finished_jobs ALTER payload SET COMPRESSION lz4, ALTER result SET COMPRESSION lz4;
    ALTER TABLE queuety.runs ALTER initial_state SET COMPRESSION lz4, ALTER state SET COMPRESSION lz4,
        ALTER result SET COMPRESSION lz4;
    ALTER TABLE queuety.history ALTER patch SET COMPRESSION lz4;
    ALTER TABLE queuety.signals ALTER payload SET COMPRESSION lz4;
    ALTER TABLE queuety.attachments ALTER value SET COMPRESSION lz4;
EXCEPTION WHEN feature_not_supported THEN
    NULL;
END $$;

-- The shapes that functions pass around ------------------------------------------------------------

CREATE TYPE queuety.lane AS (
    key text COLLATE "C", head bigint, queue text COLLATE "C", priority smallint,
    concurrency_group text COLLATE "C", handler text COLLATE "C", concurrency_limit integer,
    is_suspect boolean
);

-- One group's lanes in one band, in the course of a claim.
CREATE TYPE queuety.turn AS (
    first_lane integer, last_lane integer, queue_scope integer, group_scope integer, priority smallint,
    concurrency_limit integer,  -- the lowest of its lanes'
    goes_whole boolean,         -- its jobs need not be weighed one by one
    is_open boolean,            -- it may have more jobs that can start
    is_served boolean,
    next_place bigint
);

CREATE TYPE queuety.reservation AS (job_id bigint, priority smallint, cost_units bigint, rate_units bigint);

-- A scope's limits, and its use.
CREATE TYPE queuety.scope AS (
    key text COLLATE "C", budget bigint, rate bigint, per double precision, paused_until timestamptz,
    active_jobs bigint, active_units numeric, rate_used numeric, rate_total numeric,
    reservations queuety.reservation[]
);

CREATE TYPE queuety.refusal AS (
    reason text, scope text COLLATE "C", used numeric, reserved numeric, allowed bigint, needed numeric,
    job_id bigint, priority smallint, cost_units bigint, rate_units bigint
);

CREATE TYPE queuety.claimed_job AS (
    id bigint, handler text, payload text, attempt integer, max_attempts integer,
    timeout double precision, waited double precision, footprint integer,
    rare text,  -- JSON of what most jobs lack
    run_id bigint, role text, step_name text, epoch integer, index integer, cost_units bigint,
    revision bigint, definition text, progress text, state text, trees bigint[]
);

CREATE TYPE queuety.job_spec AS (
    handler text, queue text, priority smallint, max_attempts integer, timeout double precision,
    cost_units bigint, rate_units bigint, backoff text, concurrency_group text, concurrency_limit integer,
    delay double precision, run_at timestamptz, after_id bigint, unique_key text, role text,
    step_name text, trace text, is_unfilled boolean
);

CREATE TYPE queuety.run_change AS (
    id bigint, revision bigint, status text, step_name text, progress text, state text, result text,
    error text, has_ended boolean, is_overdue boolean, wake_in double precision, deadline_in double precision,
    trees bigint[], job_ids bigint[], claims bigint[]
);

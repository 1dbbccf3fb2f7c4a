-- One row for each limit, allowance, schedule and handler that any app has declared. What is in force stays in the
-- table of its kind. These two tables only serve to decide it, while versions of an app differ.
CREATE TABLE queuety.declarations (
    kind text COLLATE "C" NOT NULL,
    name text COLLATE "C" NOT NULL,
    last_opened text NOT NULL,  -- as JSON: the value of the last app to open that declares it
    stored text NOT NULL,       -- as JSON: the value that was last written to the table of its kind
    PRIMARY KEY (kind, name)
);

-- All that a worker's app declares. The row outlives the worker's own until its going has been dealt with.
CREATE TABLE queuety.worker_declarations (
    worker_id bigint PRIMARY KEY,
    is_counted boolean NOT NULL,    -- whether the last decision took the worker to be alive
    digest text NOT NULL,           -- of `declared`, so that equal ones are read only once
    declared text NOT NULL,         -- as JSON: {kind: {name: value}}
    handler_versions jsonb          -- {name: digest}, as in the table handler_versions
);

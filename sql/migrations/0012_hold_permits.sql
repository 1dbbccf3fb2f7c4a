-- A process that takes permits has a row in `workers` too, for its lease. It runs no jobs under that row.
ALTER TABLE queuety.workers ADD holds_permits boolean NOT NULL DEFAULT false;

-- What a worker's handlers are waiting for: a JSON list of `handler_wait`.
CREATE TABLE queuety.handler_waits (
    worker_id bigint PRIMARY KEY REFERENCES queuety.workers ON DELETE CASCADE,
    waits jsonb NOT NULL,
    stored_at timestamptz NOT NULL,
    must_survey boolean NOT NULL DEFAULT false  -- another worker has found that one of these waits can never end
);

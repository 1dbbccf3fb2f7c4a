-- The record of a durable function is the rows of its history that have a fact (durable/replay/record.py).
-- A result's value is in `patch`.
ALTER TABLE queuety.history ADD COLUMN fact text;

ALTER TABLE queuety.definitions ADD COLUMN is_durable boolean NOT NULL DEFAULT false;

-- Whether the awaited run is a call of its waiter, a durable function, and so is cancelled with it.
ALTER TABLE queuety.waits ADD COLUMN is_child boolean NOT NULL DEFAULT false;

-- The results that the body of a durable function has not been told yet. Only the worker that has the body
-- writes its record, since the record must have the results in the order in which the body saw them.
CREATE TABLE queuety.arrivals (
    run_id bigint NOT NULL,
    number integer NOT NULL,    -- of the call
    at timestamptz NOT NULL,
    value text,
    failure text,
    PRIMARY KEY (run_id, number),
    CHECK (num_nonnulls(value, failure) = 1)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000);

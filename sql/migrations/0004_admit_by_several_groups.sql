-- oldest code: 4

-- Work can draw on several groups. The two arrays run side by side, in the order of the `uses` option.
ALTER TABLE queuety.jobs ADD uses_groups text[] COLLATE "C", ADD uses_units bigint[];
ALTER TABLE queuety.finished_jobs ADD uses_groups text[] COLLATE "C", ADD uses_units bigint[],
    ADD is_unfilled boolean NOT NULL DEFAULT false;     -- it ended before a worker had filled in its templates
UPDATE queuety.finished_jobs SET is_unfilled = true WHERE status <> 'completed' AND run_id IS NULL AND cost_units = 0;

-- A handler awaits this job, and a job that can't start until that handler ends has reserved units that it needs.
ALTER TABLE queuety.jobs ADD skips_reservations boolean;

-- A job with an order key has the status in_line until that key passes to it. See order_keys.sql.
-- Items can share a batch only if they have the same batch_key. The first item's id names a batch that is processing.
ALTER TABLE queuety.jobs ADD order_key text COLLATE "C", ADD is_debounced boolean, ADD batch_key bigint, ADD batch_id bigint;
ALTER TABLE queuety.finished_jobs ADD order_key text COLLATE "C";
CREATE INDEX jobs_in_line ON queuety.jobs (order_key, id) WHERE order_key IS NOT NULL AND status IN ('in_line', 'unfilled');

CREATE TABLE queuety.order_keys (
    key text COLLATE "C" PRIMARY KEY,
    job_id bigint               -- the job that it last passed to
) WITH (fillfactor = 50, autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000);

CREATE TABLE queuety.keys_to_pass (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    key text COLLATE "C" NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000);

-- A debounced job gives up its unique key when it starts, so that the next dispatch makes another job.
DROP INDEX queuety.jobs_unique;
CREATE UNIQUE INDEX jobs_unique ON queuety.jobs (handler, unique_key)
    WHERE unique_key IS NOT NULL AND stop_reason IS NULL AND (is_debounced IS NULL OR started_at IS NULL);

-- A lane holds jobs that are admitted alike, so one look at its head speaks for a backlog of any depth. Its key is
-- one value, because a btree scan stops exactly only at a single column's bound. The key has three parts, divided
-- by \x01: the queue; the priority and the group by which the job takes turns; and a hash of all else that admission
-- reads. No name is empty, so the jobs that have no queue sort before all others.
DROP INDEX queuety.jobs_pending;
DROP FUNCTION queuety.lane_key;
CREATE FUNCTION queuety.lane_key(
    queue text, priority smallint, concurrency_group text, uses_groups text[], handler text, concurrency_limit integer,
    is_suspect boolean, declined_by bigint[], skips_reservations boolean, batch_key bigint
) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT coalesce(queue, '') || E'\x01' || priority::text || coalesce(concurrency_group, uses_groups[1], '') || E'\x01'
        || hash_record_extended(ROW(handler, concurrency_group, uses_groups, concurrency_limit, is_suspect, declined_by, skips_reservations, batch_key), 0)::text
$$;
CREATE INDEX jobs_pending ON queuety.jobs (
    queuety.lane_key(
        queue, priority, concurrency_group, uses_groups, handler, concurrency_limit, is_suspect, declined_by, skips_reservations, batch_key) COLLATE "C",
    coalesce(place, id)
) WHERE status = 'pending';
-- Finds the jobs that have lately become pending again. The primary key finds the new ones.
CREATE INDEX jobs_returned ON queuety.jobs (place) WHERE status = 'pending' AND place IS NOT NULL;

-- A scope can have several rates: a JSON list of {"units": ..., "per": ...}.
ALTER TABLE queuety.limits
    ADD declared_rates jsonb CHECK (jsonb_array_length(declared_rates) > 0),
    ADD live_rates jsonb CHECK (jsonb_array_length(live_rates) > 0),
    -- Since when its rates have counted every start, by steady_now(). It is NULL if that began before this column.
    ADD counts_since timestamptz;
UPDATE queuety.limits SET
    declared_rates = CASE WHEN declared_rate IS NOT NULL
        THEN jsonb_build_array(jsonb_build_object('units', declared_rate, 'per', declared_per)) END,
    live_rates = CASE WHEN live_rate IS NOT NULL
        THEN jsonb_build_array(jsonb_build_object('units', live_rate, 'per', live_per)) END;
ALTER TABLE queuety.limits DROP declared_rate, DROP declared_per, DROP live_rate, DROP live_per;

-- The units that started under a scope's rates, added up in short spans of time. All of a span's units count as if
-- they had started with its last start. The times are those of steady_now().
CREATE TABLE queuety.rate_spans (
    scope text COLLATE "C" NOT NULL,
    ends_at timestamptz NOT NULL,
    last_start timestamptz NOT NULL,
    units numeric NOT NULL CHECK (units >= 0),
    expires_at timestamptz NOT NULL,
    PRIMARY KEY (scope, ends_at)
) WITH (fillfactor = 70);
INSERT INTO queuety.rate_spans
SELECT scope, at, at, sum(units), max(expires_at) FROM queuety.rate_starts WHERE expires_at > queuety.now() GROUP BY scope, at;
CREATE INDEX rate_spans_expiry ON queuety.rate_spans (expires_at);
DROP TABLE queuety.rate_starts;

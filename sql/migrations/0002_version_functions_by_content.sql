-- oldest code: 2

-- The sets of internal functions, views and types that are installed. Each name in a set ends in its checksum.
CREATE TABLE queuety.function_sets (checksum text PRIMARY KEY);

DROP TYPE queuety.lane, queuety.turn, queuety.scope, queuety.reservation, queuety.refusal, queuety.claimed_job,
    queuety.job_spec, queuety.run_change CASCADE;

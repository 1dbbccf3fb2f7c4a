-- PostgreSQL prepares a table's checks anew for each statement that writes to it. On `jobs`, a check of the status
-- and the units made the insert of one job a quarter slower, and that of a thousand 5% slower. So the tables that each
-- job or step writes to have only their keys and NOT NULLs: jobs, finished_jobs, runs, history, trees and signals.

ALTER TABLE queuety.handlers ADD CONSTRAINT handlers_options_are_an_object CHECK (jsonb_typeof(options) = 'object');

ALTER TABLE queuety.workers
    ADD CONSTRAINT workers_have_room CHECK (concurrency > 0),
    ADD CONSTRAINT workers_have_a_lease CHECK (lease > '0');

ALTER TABLE queuety.schedules
    ADD CONSTRAINT schedules_have_one_timing CHECK ((timing ? 'every') <> (timing ? 'cron')),
    ADD CONSTRAINT schedules_have_a_known_overlap CHECK (overlap IN ('allow', 'skip', 'buffer')),
    ADD CONSTRAINT schedules_last_started_one_thing CHECK (num_nonnulls(last_job_id, last_run_id) = num_nonnulls(last_at));

ALTER TABLE queuety.uncommitted_descendants
    ADD CONSTRAINT uncommitted_descendants_are_in_a_tree CHECK (cardinality(trees) > 0);

-- These can be large, so the rows that 0.1.0 wrote are not read.
ALTER TABLE queuety.handler_minutes
    ADD CONSTRAINT handler_minutes_count_up CHECK (least(completed, failed) >= 0) NOT VALID;

ALTER TABLE queuety.definitions
    ADD CONSTRAINT definitions_are_named_by_a_hash CHECK (length(hash) = 64) NOT VALID,
    ADD CONSTRAINT definitions_limits_are_an_object CHECK (jsonb_typeof(limits) = 'object') NOT VALID;

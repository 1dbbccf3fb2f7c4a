-- oldest code: 2

-- The sets of internal functions, views and types that are installed. Each name in a set ends in its checksum.
CREATE TABLE queuety.function_sets (
    checksum text PRIMARY KEY,
    schema_version integer NOT NULL,            -- the last migration that its release knows
    release integer[] NOT NULL,                 -- such as {0,2,1}
    serves_public boolean NOT NULL,             -- the public views and dispatch() call into it
    used_at timestamptz NOT NULL DEFAULT now()
);
CREATE UNIQUE INDEX function_sets_one_serves_public ON queuety.function_sets (serves_public) WHERE serves_public;

ALTER TABLE queuety.schema_version ADD PRIMARY KEY (version), ADD CHECK (oldest_code >= 1);

-- What 0.1.0 installed without a checksum. It is listed by name, because users may keep functions of their own in
-- this schema. A fresh install has only the types.
DROP VIEW IF EXISTS queuety.active_jobs, queuety.pending_jobs, queuety.live_reservations, queuety.run_status;

DO $$
DECLARE
    v_function regprocedure;
BEGIN
    FOR v_function IN
        SELECT oid FROM pg_proc
        WHERE pronamespace = (SELECT relnamespace FROM pg_class WHERE oid = 'queuety.jobs'::regclass) AND proname IN (
            'add_jobs', 'add_spend', 'add_unique_job', 'admit', 'apply_effects', 'apply_rare_effects', 'arm_waits',
            'band', 'bucket', 'cancel_jobs', 'cancel_lone_job', 'charge', 'check_admission', 'claim_jobs',
            'commit_alone', 'commit_moves', 'complete_job', 'count_in_trees', 'create_runs', 'delete_jobs',
            'delete_runs', 'delete_unneeded_runs', 'do_chores', 'emit_chunks', 'end_stalled_exchanges', 'exchange',
            'explain_job', 'find_active', 'find_ended_jobs', 'find_ended_runs', 'find_lanes', 'find_limits',
            'find_usage', 'find_waiting_work', 'finish_jobs', 'footprint', 'frees_at', 'group_end', 'has_job',
            'holds_claim', 'in_words', 'is_limited', 'is_needed', 'is_unfinished', 'load_runs', 'lock_buckets',
            'lock_run', 'lock_scopes', 'mark_transaction', 'may_have_waiters', 'move_cursors', 'next_round',
            'notify_due', 'notify_waiters', 'notify_workers', 'park_oversized', 'plan_turns', 'priorities',
            'priority_rank', 'promote_jobs', 'purge_expired', 'read_attachment', 'read_payload', 'read_state',
            'reap_worker', 'record_starts', 'report_row', 'requeue_job', 'reserve_units', 'reserved_cursors',
            'resume_worker', 'retry_jobs', 'room_in_lane', 'set_limits', 'settle_charge', 'settle_jobs',
            'stable_now', 'survey_keys', 'survey_lanes', 'survey_parked', 'survey_queues', 'survey_scopes',
            'take_jobs', 'tell_waiters', 'timer', 'uncount_rolled_back', 'walk_lanes')
    LOOP
        EXECUTE format('DROP FUNCTION %s', v_function);
    END LOOP;
END $$;

DROP TYPE queuety.lane, queuety.turn, queuety.scope, queuety.reservation, queuety.refusal, queuety.claimed_job,
    queuety.job_spec, queuety.run_change;

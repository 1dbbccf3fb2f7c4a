-- A pending job that is offered for admission. `bytes` is the size of its payload and its run's state.
CREATE TYPE queuety.candidate AS (
    lane_number integer, id bigint, tid tid, place bigint, cost_units bigint, rate_units bigint, uses_units bigint[],
    bytes bigint
);

-- What a worker has room for. `caps` has the most jobs to take of a handler, and `needs` the bytes that each job takes.
-- All but `slots` are NULL where they can't bind.
CREATE TYPE queuety.worker_room AS (
    slots integer, caps integer[], needs bigint[], memory bigint,
    takes_suspect boolean,
    takes_any_size boolean,     -- true while it runs nothing, so that no job is too large for ever
    batch_sizes integer[], batch_waits double precision[],  -- as in form_batches; NULL if no handler takes batches
    handlers text[]             -- those that have an entry in any of the four arrays above, which run beside this one
);

-- Why a job can't start. `reason` is worker, oversized_cost, oversized_rate, paused, limit, budget or rate.
-- Before admission, it can also be other_code.
-- `reserved` is what the scope holds free for jobs ahead of this one.
CREATE TYPE queuety.refusal AS (
    lane_number integer, job_id bigint, reason text, scope_number integer, reserved numeric, needed bigint
);

-- A payload or a state up to this size comes with the claim. A larger one is fetched when its job starts.
CREATE FUNCTION queuety.largest_sent_value()
RETURNS integer LANGUAGE sql IMMUTABLE AS $$ SELECT 65536 $$;

-- The memory that a large value takes in a worker: as it is received, as text, and decoded. NULL for a small one.
CREATE FUNCTION queuety.memory_for(bytes bigint)
RETURNS bigint LANGUAGE sql IMMUTABLE AS $$ SELECT CASE WHEN bytes > queuety.largest_sent_value() THEN 3 * bytes END $$;

-- Whether a worker has a limit of its own, beyond its slots, for a lane's jobs.
CREATE FUNCTION queuety.worker_limits_apply(room queuety.worker_room, handler_number integer, is_suspect boolean)
RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT is_suspect OR coalesce(room.caps[handler_number], room.needs[handler_number]) IS NOT NULL
$$;

-- Decides which of the candidates can start, one after the other. This is the only place that does, for claims and
-- explanations alike. A lane's first refusal ends it, so no job overtakes an older one of its lane.
--
-- It changes nothing in the database. `scopes` and `room` come back with the admitted jobs counted, and with the
-- reservations that `worker` makes. `next_places` has where each lane goes on, and `last_served` the rank of each
-- lane's last admitted job, counted on from `served_before`.
CREATE FUNCTION queuety.admit_jobs(
    candidates queuety.candidate[], rules queuety.lane_rules[], worker bigint, served_before integer,
    INOUT scopes queuety.scope[], INOUT room queuety.worker_room, INOUT next_places bigint[], INOUT last_served integer[],
    OUT admitted tid[], OUT refusals queuety.refusal[]
) LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    -- What changes with each job is kept in plain arrays, which are many times quicker to update than rows.
    v_free_units bigint[];
    v_free_rate bigint[];
    v_active_jobs bigint[];
    v_has_reservations boolean[];
    v_is_refused boolean[];
    v_count integer := 0;
    v_slots integer := room.slots;
    v_job queuety.candidate;
    v_lane_number integer := 0;
    v_lane queuety.lane_rules;
    v_worker_limits_apply boolean;
    v_memory bigint;
    v_demand queuety.demand;
    v_scope queuety.scope;
    v_ahead record;
    v_refusal queuety.refusal;
    v_is_past_refusal boolean;
    s integer;
BEGIN
    FOR s IN 1 .. coalesce(cardinality(scopes), 0) LOOP
        v_scope := scopes[s];
        v_free_units[s] := v_scope.free_units;
        v_free_rate[s] := v_scope.free_rate;
        v_active_jobs[s] := v_scope.active_jobs;
        v_has_reservations[s] := v_scope.reservations IS NOT NULL;
    END LOOP;

    FOREACH v_job IN ARRAY candidates LOOP
        CONTINUE WHEN v_is_refused[v_job.lane_number];
        IF v_job.lane_number <> v_lane_number THEN
            v_lane_number := v_job.lane_number;
            v_lane := rules[v_lane_number];
            v_worker_limits_apply := queuety.worker_limits_apply(room, v_lane.handler_number, v_lane.is_suspect);
        END IF;

        -- The worker's own limits come first, since it must reserve nothing for a job that it couldn't start.
        IF v_worker_limits_apply OR v_job.bytes > queuety.largest_sent_value() THEN
            v_memory := coalesce(room.needs[v_lane.handler_number], 0) + coalesce(queuety.memory_for(v_job.bytes), 0);
            IF room.caps[v_lane.handler_number] <= 0 OR v_lane.is_suspect AND NOT room.takes_suspect
                OR v_memory > greatest(0, room.memory) AND room.memory IS NOT NULL AND NOT (room.takes_any_size AND v_count = 0)
            THEN
                v_is_refused[v_lane_number] := true;
                refusals := refusals || ROW(v_lane_number, v_job.id, 'worker', NULL, NULL, v_memory)::queuety.refusal;
                CONTINUE;
            END IF;
        END IF;

        IF v_lane.demands IS NOT NULL THEN
            v_refusal := NULL;
            IF v_lane.is_paused OR v_active_jobs[v_lane.group_number] >= v_lane.concurrency_limit THEN
                -- If the cause is a pause, find_lasting_refusal says so below.
                v_refusal := ROW(v_lane_number, v_job.id, 'limit', v_lane.group_number, 0, 1);
            ELSE
                FOREACH v_demand IN ARRAY v_lane.demands LOOP
                    s := v_demand.scope_number;
                    CONTINUE WHEN NOT (v_has_reservations[s] OR coalesce(
                        queuety.rate_of(v_demand, v_job) > v_free_rate[s] OR queuety.cost_of(v_demand, v_job) > v_free_units[s],
                        false));
                    v_ahead := queuety.reserved_ahead(scopes, s, v_lane, v_job.id);
                    IF queuety.rate_of(v_demand, v_job) > greatest(0, v_free_rate[s] - v_ahead.rate_units) AND v_free_rate[s] IS NOT NULL THEN
                        v_refusal := ROW(v_lane_number, v_job.id, 'rate', s, v_ahead.rate_units, queuety.rate_of(v_demand, v_job));
                        EXIT;
                    ELSIF queuety.cost_of(v_demand, v_job) > greatest(0, v_free_units[s] - v_ahead.cost_units) AND v_free_units[s] IS NOT NULL THEN
                        v_refusal := ROW(v_lane_number, v_job.id, 'budget', s, v_ahead.cost_units, queuety.cost_of(v_demand, v_job));
                        EXIT;
                    END IF;
                END LOOP;
            END IF;

            IF v_refusal.reason IS NOT NULL THEN
                v_is_refused[v_lane_number] := true;
                v_refusal := coalesce(queuety.find_lasting_refusal(scopes, v_lane, v_job), v_refusal);
                refusals := refusals || v_refusal;
                -- The job keeps what it has reserved in the scopes before the one that refuses it, and gives up the rest.
                v_is_past_refusal := v_refusal.reason NOT IN ('budget', 'rate');
                FOREACH v_demand IN ARRAY v_lane.demands LOOP
                    s := v_demand.scope_number;
                    IF s = v_refusal.scope_number AND NOT v_is_past_refusal THEN
                        scopes[s] := queuety.reserve(scopes[s], ROW(
                            worker, v_job.id, v_lane.priority,
                            CASE v_refusal.reason WHEN 'budget' THEN v_refusal.needed ELSE 0 END,
                            queuety.rate_of(v_demand, v_job), v_ahead.waits_since, NULL, true)::queuety.reservation,
                            v_refusal.needed > CASE v_refusal.reason WHEN 'budget' THEN (scopes[s]).free_units - v_free_units[s]
                                ELSE (scopes[s]).free_rate - v_free_rate[s] END);
                        v_has_reservations[s] := true;
                        v_is_past_refusal := true;
                    ELSIF v_has_reservations[s] THEN
                        scopes[s] := queuety.keep_reservation(scopes[s], worker, v_job.id, NOT v_is_past_refusal);
                    END IF;
                END LOOP;
                CONTINUE;
            END IF;

            FOREACH v_demand IN ARRAY v_lane.demands LOOP
                s := v_demand.scope_number;
                v_free_units[s] := v_free_units[s] - queuety.cost_of(v_demand, v_job);
                v_free_rate[s] := v_free_rate[s] - queuety.rate_of(v_demand, v_job);
                v_active_jobs[s] := v_active_jobs[s] + 1;
                IF v_has_reservations[s] THEN
                    scopes[s] := queuety.use_reservation(scopes[s], v_job.id);
                    v_has_reservations[s] := (scopes[s]).reservations IS NOT NULL;
                END IF;
            END LOOP;
        END IF;

        IF v_worker_limits_apply OR v_job.bytes > queuety.largest_sent_value() THEN
            IF room.caps[v_lane.handler_number] IS NOT NULL THEN
                room.caps[v_lane.handler_number] := room.caps[v_lane.handler_number] - 1;
            END IF;
            room.memory := room.memory - v_memory;
            room.takes_suspect := room.takes_suspect AND NOT v_lane.is_suspect;
        END IF;
        v_count := v_count + 1;
        admitted[v_count] := v_job.tid;
        next_places[v_lane_number] := v_job.place + 1;
        last_served[v_lane_number] := served_before + v_count;
        EXIT WHEN v_count = v_slots;
    END LOOP;

    room.takes_any_size := room.takes_any_size AND v_count = 0;
    FOR s IN 1 .. coalesce(cardinality(scopes), 0) LOOP
        v_scope := scopes[s];
        v_scope.started_rate := v_scope.started_rate + v_scope.free_rate - v_free_rate[s];
        v_scope.free_units := v_free_units[s];
        v_scope.free_rate := v_free_rate[s];
        v_scope.active_jobs := v_active_jobs[s];
        scopes[s] := v_scope;
    END LOOP;
END $$;

-- For a job that is refused: a reason that no ending of other work can remove, or NULL. Such a job reserves nothing.
CREATE FUNCTION queuety.find_lasting_refusal(scopes queuety.scope[], lane queuety.lane_rules, job queuety.candidate)
RETURNS queuety.refusal LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    v_demand queuety.demand;
    v_scope queuety.scope;
    v_pause queuety.refusal;
BEGIN
    FOREACH v_demand IN ARRAY lane.demands LOOP
        v_scope := scopes[v_demand.scope_number];
        IF queuety.cost_of(v_demand, job) > v_scope.budget THEN
            RETURN ROW(job.lane_number, job.id, 'oversized_cost'::text, v_demand.scope_number, 0::numeric, queuety.cost_of(v_demand, job));
        ELSIF queuety.rate_of(v_demand, job) > v_scope.smallest_rate THEN
            RETURN ROW(job.lane_number, job.id, 'oversized_rate'::text, v_demand.scope_number, 0::numeric, queuety.rate_of(v_demand, job));
        ELSIF v_scope.paused_until IS NOT NULL AND v_pause.reason IS NULL THEN
            v_pause := ROW(job.lane_number, job.id, 'paused', v_demand.scope_number, 0, 0);
        END IF;
    END LOOP;
    RETURN CASE WHEN v_pause.reason IS NOT NULL THEN v_pause END;
END $$;

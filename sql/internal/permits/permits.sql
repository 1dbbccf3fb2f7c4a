-- A permit is a row of `jobs` that its caller runs. It waits in a queue that only its holder's process serves, is
-- admitted by the same claim as any job, and is deleted when it ends. Its payload is the charge to make on admission.

-- `specs`, `charges` and `spec_numbers` are the arguments of add_jobs. For each permit that has a job in `compared_jobs`,
-- the reply says whether that job uses one of its groups too.
CREATE TYPE queuety.new_permits AS (specs jsonb, charges text[], spec_numbers integer[], compared_jobs bigint[]);

-- `units` has what was really used of each group, if that differs from what was admitted. `charge` is a charge_ending.
CREATE TYPE queuety.permit_ending AS (id bigint, admitted_at timestamptz, units bigint[], charge jsonb);

CREATE TYPE queuety.permit_request AS (
    queue text,
    server bigint,                  -- as the last reply gave it, or NULL if the holder has just connected
    endings jsonb,                  -- a list of permit_ending
    new_permits queuety.new_permits,
    oldest_claim bigint,            -- the holder's new one, if it has changed
    starts_afresh boolean,          -- the holder lost its connection, and has forgotten the permits that waited
    groups_to_lock text[],          -- if a rate may be corrected: the groups of those permits and of all that wait
    seconds_since_reconnection double precision,
    reaps_dead_workers boolean,
    to_claim queuety.claim_request
);

-- A permit whose wait is over. It is admitted unless it has a `charge`, a charge_reply, that was not stored.
CREATE TYPE queuety.permit_verdict AS (id bigint, charge json);

CREATE TYPE queuety.permit_reply AS (
    server bigint,                  -- server_fingerprint()
    new_ids bigint[],
    overlapping_ids bigint[],       -- the new permits that use a group of their job in `compared_jobs`
    verdicts queuety.permit_verdict[],
    admitted_at timestamptz,        -- by the clock of rates
    deferred_charges bigint[],      -- the charges whose endings must be sent again
    claimed queuety.claim_reply,
    claimed_permits queuety.claimed_job[]
);

-- A permit holder's one call: end permits, add new ones, claim those that fit, and store their charges. The first
-- three results are those of `exchange`, whose locks and checks it shares.
CREATE FUNCTION queuety.exchange_permits(
    holder bigint, connection_number integer, expected queuety.expected_time, request queuety.permit_request,
    OUT is_registered boolean, OUT is_time_expected boolean, OUT clock_seconds double precision,
    OUT permits queuety.permit_reply
) LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off SET enable_mergejoin = off
SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    v_exchange record := queuety.exchange(holder, connection_number, expected, NULL, NULL, NULL);
    v_reply queuety.permit_reply := ROW(queuety.server_fingerprint(), NULL, NULL, NULL, NULL, NULL, NULL, NULL);
    v_endings queuety.permit_ending[];
    v_charge_endings jsonb;
    v_added record;
    v_charged record;
    v_left_waiting bigint[];
BEGIN
    -- A failover or a restore can lose permits, and bring back ended ones, without breaking a connection that passes
    -- a pooler. The holder is then made to connect again, which puts its rows right.
    is_registered := v_exchange.is_registered AND coalesce(request.server = v_reply.server, true);
    is_time_expected := v_exchange.is_time_expected;
    clock_seconds := v_exchange.clock_seconds;
    IF NOT (is_registered AND is_time_expected) THEN
        RETURN;
    END IF;

    -- No worker may be running, and then nobody else frees the permits of a process that has died.
    IF request.reaps_dead_workers THEN
        PERFORM queuety.reap_dead_workers(holder, queuety.now(), request.seconds_since_reconnection);
    END IF;
    IF request.oldest_claim IS NOT NULL THEN
        UPDATE queuety.workers SET oldest_claim = request.oldest_claim WHERE id = holder;
    END IF;
    -- A transaction that took scopes' locks twice could deadlock, so the claim's are taken here as well.
    IF request.groups_to_lock IS NOT NULL THEN
        PERFORM queuety.lock_scopes(ARRAY(SELECT 'group:' || unnest(request.groups_to_lock)), true);
    END IF;
    IF request.endings IS NOT NULL THEN
        v_endings := ARRAY(SELECT jsonb_populate_recordset(NULL::queuety.permit_ending, request.endings));
        PERFORM queuety.end_permits(v_endings);
        v_charge_endings := (SELECT jsonb_agg(charge) FROM unnest(v_endings) WHERE charge IS NOT NULL);
    END IF;
    IF request.starts_afresh THEN
        v_charge_endings := coalesce(v_charge_endings, '[]') || queuety.drop_waiting_permits(request.queue);
    END IF;
    IF request.new_permits IS DISTINCT FROM NULL THEN
        v_added := queuety.add_permits(request.new_permits);
        v_reply.new_ids := v_added.ids;
        v_reply.overlapping_ids := v_added.overlapping_ids;
    END IF;
    IF request.to_claim IS DISTINCT FROM NULL THEN
        v_reply.admitted_at := queuety.steady_now();
        v_exchange := queuety.exchange(holder, connection_number, expected, NULL, NULL, request.to_claim);
        v_reply.claimed := v_exchange.claimed;
        v_reply.claimed_permits := ARRAY(SELECT queuety.read_taken_jobs(v_exchange.taken));
    END IF;

    v_charged := queuety.charge_permits(v_reply.claimed_permits, v_reply.admitted_at, v_charge_endings);
    v_reply.verdicts := v_charged.verdicts;
    v_reply.deferred_charges := v_charged.deferred;
    IF v_reply.new_ids IS NOT NULL THEN
        v_left_waiting := ARRAY(SELECT unnest(v_reply.new_ids) EXCEPT SELECT id FROM unnest(v_reply.verdicts));
        IF v_left_waiting <> '{}' THEN
            v_reply.verdicts := v_reply.verdicts || queuety.refuse_hopeless_permits(v_left_waiting);
        END IF;
    END IF;
    permits := v_reply;
END $$;

CREATE FUNCTION queuety.add_permits(given queuety.new_permits, OUT ids bigint[], OUT overlapping_ids bigint[])
LANGUAGE plpgsql AS $$
BEGIN
    ids := queuety.add_jobs(given.specs, given.charges, given.spec_numbers, notifies => false);
    IF given.compared_jobs IS NOT NULL THEN
        overlapping_ids := ARRAY(
            SELECT p.id FROM unnest(ids, given.compared_jobs) AS pair (permit_id, job_id)
            JOIN queuety.jobs AS j ON j.id = pair.job_id JOIN queuety.jobs AS p ON p.id = pair.permit_id
            WHERE (j.concurrency_group || j.uses_groups) && p.uses_groups);
    END IF;
END $$;

-- Deletes permits, which frees their budgets, and corrects what they counted in rates. Ending one twice changes
-- nothing. If any has `units`, the caller holds the locks of its groups.
CREATE FUNCTION queuety.end_permits(endings queuety.permit_ending[])
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_corrections queuety.rate_correction[];
BEGIN
    WITH ended AS (
        DELETE FROM queuety.jobs AS j USING unnest(endings) AS e WHERE j.id = e.id
        RETURNING j.uses_groups, j.uses_units, e.admitted_at, e.units
    )
    SELECT array_agg(ROW('group:' || name, admitted_at, change)::queuety.rate_correction) INTO v_corrections FROM (
        SELECT name, admitted_at, sum(used - admitted) AS change
        FROM ended, unnest(uses_groups, uses_units, units) AS amounts (name, admitted, used)
        WHERE used <> admitted AND admitted_at IS NOT NULL GROUP BY name, admitted_at
    ) AS changes;
    IF v_corrections IS NOT NULL THEN
        PERFORM queuety.correct_rates(v_corrections);
    END IF;
END $$;

-- Deletes a holder's permits that are not admitted. Any of them with a charge was admitted once, in a reply that its
-- holder never got. It returns the endings that withdraw those charges.
CREATE FUNCTION queuety.drop_waiting_permits(own_queue text)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    v_lanes queuety.lane_range := queuety.range_under(own_queue);
    v_ids bigint[] := ARRAY(
        SELECT id FROM queuety.pending_jobs WHERE lane >= v_lanes.first_key AND lane < v_lanes.end_key
        UNION ALL SELECT id FROM queuety.jobs WHERE status = 'oversized' AND queue = own_queue);
BEGIN
    DELETE FROM queuety.jobs WHERE id = ANY (v_ids);
    RETURN (
        SELECT coalesce(jsonb_agg(jsonb_build_object('id', id, 'is_withdrawn', true)), '[]')
        FROM queuety.open_charges WHERE holder_id = ANY (v_ids));
END $$;

-- Deletes all the permits of a process that is gone. Their charges stand, unsettled, since the calls may have been made.
CREATE FUNCTION queuety.drop_permits(holder bigint)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM queuety.jobs WHERE id = ANY (ARRAY(SELECT id FROM queuety.active_jobs WHERE worker_id = holder));
    PERFORM queuety.drop_waiting_permits(queues[1]) FROM queuety.workers WHERE id = holder;
END $$;

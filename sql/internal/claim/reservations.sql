-- A job that a budget or a rate refuses gets a reservation there, and jobs behind it leave those units free. Each worker
-- has one reservation in a scope at most, so that none can hog the scope.
--
-- Reservations rank by priority, then by `made_at`. All of a job's reservations have the time of its first. So two jobs
-- rank alike in every scope, and can't each hold what the other needs.
CREATE TYPE queuety.reservation AS (
    worker_id bigint, job_id bigint, priority smallint, cost_units bigint, rate_units bigint,
    made_at timestamptz,        -- NULL in one that the claim under way has made
    expires_at timestamptz,
    binds_equals boolean        -- whether jobs of its own priority leave its units free too
);

-- The reservations whose jobs still wait.
CREATE VIEW queuety.live_reservations AS
SELECT * FROM queuety.reservations AS r
WHERE (SELECT status FROM queuety.jobs WHERE id = r.job_id) = 'pending';

-- The reservations in these scopes.
--
-- In a long line, the units of all would lie idle while each waits for its process to come. So at its own priority, a
-- reservation holds units only once it is near the front, or has waited long. Until then it only keeps its place.
CREATE FUNCTION queuety.find_reservations(keys text[], at timestamptz)
RETURNS TABLE (scope text, reservations queuety.reservation[]) LANGUAGE sql STABLE AS $$
    SELECT scope, array_agg(ROW(
        worker_id, job_id, priority, cost_units, rate_units, made_at, expires_at,
        place <= 4 OR made_at < at - interval '2 seconds')::queuety.reservation)
    FROM (
        SELECT *, row_number() OVER (PARTITION BY scope ORDER BY priority, made_at, job_id) AS place
        FROM queuety.live_reservations WHERE scope = ANY (keys) AND expires_at > at
    ) AS in_line GROUP BY scope
$$;

-- How many reservations in a scope rank before this worker's. With none of its own, that is 0.
CREATE FUNCTION queuety.count_ahead(scope queuety.scope, worker bigint)
RETURNS integer LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN (
        SELECT count(*) FROM unnest(scope.reservations) AS own, unnest(scope.reservations) AS other
        WHERE own.worker_id = worker AND (other.priority, other.made_at) < (own.priority, coalesce(own.made_at, 'infinity')));
END $$;

-- The units that scope `number` holds free for jobs ahead of this one, and the time of the job's own reservations.
CREATE FUNCTION queuety.reserved_ahead(
    scopes queuety.scope[], number integer, lane queuety.lane_rules, job_id bigint,
    OUT cost_units numeric, OUT rate_units numeric, OUT waits_since timestamptz
) LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    v_demand queuety.demand;
    v_other queuety.reservation;
BEGIN
    FOREACH v_demand IN ARRAY lane.demands LOOP
        FOREACH v_other IN ARRAY coalesce((scopes[v_demand.scope_number]).reservations, '{}') LOOP
            CONTINUE WHEN v_other.job_id <> job_id;
            waits_since := least(waits_since, v_other.made_at);
        END LOOP;
    END LOOP;
    cost_units := 0;
    rate_units := 0;
    FOREACH v_other IN ARRAY coalesce((scopes[number]).reservations, '{}') LOOP
        CONTINUE WHEN v_other.job_id = job_id OR v_other.priority > lane.priority OR lane.skips_reservations;
        CONTINUE WHEN v_other.priority = lane.priority AND NOT v_other.binds_equals;
        CONTINUE WHEN v_other.priority = lane.priority AND waits_since IS NOT NULL
            AND (coalesce(v_other.made_at, 'infinity'), v_other.job_id) > (waits_since, job_id);
        cost_units := cost_units + v_other.cost_units;
        rate_units := rate_units + v_other.rate_units;
    END LOOP;
END $$;

-- A scope after it has refused a job. The job gets its worker's reservation, unless it has one already, or a job of
-- its priority or a higher one has that.
--
-- A new reservation holds for the rest of the claim. It is stored only if `outlives_claim` is true. A claim that has itself
-- just taken as many units as the job needs is not being starved, and most claims under a busy budget are like that.
CREATE FUNCTION queuety.reserve(scope queuety.scope, wanted queuety.reservation, outlives_claim boolean)
RETURNS queuety.scope LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    v_other queuety.reservation;
    v_kept queuety.reservation[];
BEGIN
    FOREACH v_other IN ARRAY coalesce(scope.reservations, '{}') LOOP
        IF v_other.job_id = wanted.job_id AND v_other.worker_id = wanted.worker_id THEN
            outlives_claim := true;
            wanted.expires_at := CASE WHEN v_other.cost_units = wanted.cost_units THEN v_other.expires_at END;
        ELSIF v_other.job_id = wanted.job_id OR v_other.worker_id = wanted.worker_id AND v_other.priority <= wanted.priority THEN
            RETURN scope;
        ELSIF v_other.worker_id <> wanted.worker_id THEN
            v_kept := v_kept || v_other;
        END IF;
    END LOOP;
    scope.reservations := v_kept || wanted;
    IF outlives_claim THEN
        scope.to_reserve := wanted;
    END IF;
    RETURN scope;
END $$;

-- A scope after another scope has refused a job. If the worker has a reservation here for it, that is renewed or given up.
CREATE FUNCTION queuety.keep_reservation(scope queuety.scope, worker bigint, job_id bigint, is_kept boolean)
RETURNS queuety.scope LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    v_own queuety.reservation;
BEGIN
    FOREACH v_own IN ARRAY coalesce(scope.reservations, '{}') LOOP
        CONTINUE WHEN v_own.job_id <> job_id OR v_own.worker_id IS DISTINCT FROM worker;
        IF is_kept THEN
            scope.to_reserve := v_own;
        ELSE
            scope := queuety.use_reservation(scope, job_id);
            scope.is_given_up := true;
        END IF;
    END LOOP;
    RETURN scope;
END $$;

-- A scope without a job's reservation. The stored row can stay, since it counts only while its job is pending.
CREATE FUNCTION queuety.use_reservation(scope queuety.scope, job_id bigint)
RETURNS queuety.scope LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    v_other queuety.reservation;
    v_kept queuety.reservation[];
BEGIN
    FOREACH v_other IN ARRAY coalesce(scope.reservations, '{}') LOOP
        CONTINUE WHEN v_other.job_id = job_id;
        v_kept := v_kept || v_other;
    END LOOP;
    scope.reservations := v_kept;
    RETURN scope;
END $$;

-- Stores what a claim has done to its worker's reservations. The caller holds the scopes' locks.
-- Returns the scopes where one was given up, since other jobs may have been waiting for those units.
CREATE FUNCTION queuety.store_reservations(scopes queuety.scope[], worker bigint, at timestamptz, seconds double precision)
RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    v_expiry timestamptz := at + seconds * interval '1 second';
    v_scope queuety.scope;
    v_wanted queuety.reservation;
    v_given_up text[];
BEGIN
    FOREACH v_scope IN ARRAY scopes LOOP
        IF v_scope.is_given_up THEN
            v_given_up := v_given_up || v_scope.key;
        END IF;
        v_wanted := v_scope.to_reserve;
        IF v_wanted.job_id IS NOT NULL THEN
            -- Renewing twice a second is enough, and saves a write in most claims.
            CONTINUE WHEN v_wanted.expires_at > v_expiry - interval '0.5 seconds';
            INSERT INTO queuety.reservations (scope, worker_id, job_id, priority, cost_units, rate_units, made_at, expires_at)
            VALUES (v_scope.key, worker, v_wanted.job_id, v_wanted.priority, v_wanted.cost_units, v_wanted.rate_units,
                coalesce(v_wanted.made_at, at), v_expiry)
            ON CONFLICT (scope, worker_id) DO UPDATE SET
                job_id = excluded.job_id, priority = excluded.priority, cost_units = excluded.cost_units,
                rate_units = excluded.rate_units, made_at = excluded.made_at, expires_at = excluded.expires_at;
        ELSIF v_scope.is_given_up THEN
            DELETE FROM queuety.reservations WHERE scope = v_scope.key AND worker_id = worker;
        END IF;
    END LOOP;
    RETURN v_given_up;
END $$;

CREATE TYPE queuety.refusal AS (
    reason text, scope text COLLATE "C", used numeric, reserved numeric, allowed bigint, needed numeric,
    job_id bigint, priority smallint, cost_units bigint, rate_units bigint
);

-- The shared admission checks, for the claim and for explanations alike. Returns why `slots` jobs with
-- this much cost and rate between them can't start, or NULL. `scopes` has the handler's, the group's
-- and the queue's, in the order in which they are asked, which is also the order of reservations.
CREATE FUNCTION queuety.check_admission(
    scopes queuety.scope[], job_id bigint, priority smallint, concurrency_limit integer, slots integer,
    cost numeric, rate numeric
) RETURNS queuety.refusal LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    s queuety.scope;
    v_reservation queuety.reservation;
    v_cost_ahead numeric;
    v_rate_ahead numeric;
    v queuety.refusal;
BEGIN
    -- These come first, because a job that they refuse must reserve nothing.
    FOREACH s IN ARRAY scopes LOOP
        IF cost > s.budget THEN
            v := ROW('oversized_cost', s.key, 0, 0, s.budget, cost, NULL, NULL, NULL, NULL);
        ELSIF rate > s.rate THEN
            v := ROW('oversized_rate_units', s.key, 0, 0, s.rate, rate, NULL, NULL, NULL, NULL);
        ELSIF s.paused_until IS NOT NULL AND v.reason IS NULL THEN
            v := ROW(split_part(s.key, ':', 1) || '_paused', s.key, 0, 0, 0, 0, NULL, NULL, NULL, NULL);
        END IF;
    END LOOP;
    s := scopes[2];
    IF v.reason IS NULL AND s.active_jobs + slots > concurrency_limit THEN
        v := ROW('group_limit', s.key, s.active_jobs, 0, concurrency_limit, slots, NULL, NULL, NULL, NULL);
    END IF;

    FOREACH s IN ARRAY scopes LOOP
        EXIT WHEN v.reason IS NOT NULL;
        CONTINUE WHEN s.budget IS NULL AND s.rate IS NULL;
        v_cost_ahead := 0;
        v_rate_ahead := 0;
        FOREACH v_reservation IN ARRAY coalesce(s.reservations, '{}') LOOP
            EXIT WHEN v_reservation.job_id = job_id OR v_reservation.priority > priority;
            v_cost_ahead := v_cost_ahead + v_reservation.cost_units;
            v_rate_ahead := v_rate_ahead + v_reservation.rate_units;
        END LOOP;
        IF rate > 0 AND s.rate_used + v_rate_ahead + rate > s.rate THEN
            v := ROW(split_part(s.key, ':', 1) || '_rate', s.key, s.rate_used, v_rate_ahead, s.rate, rate, NULL, NULL, 0, rate);
        ELSIF cost > 0 AND s.active_units + v_cost_ahead + cost > s.budget THEN
            v := ROW(split_part(s.key, ':', 1) || '_budget', s.key, s.active_units, v_cost_ahead, s.budget, cost, NULL, NULL, cost, rate);
        END IF;
    END LOOP;
    IF v.reason IS NULL THEN
        RETURN NULL;
    END IF;
    v.job_id := job_id;
    v.priority := priority;
    RETURN v;
END $$;

-- A scope after it has admitted work, which ends the reservation of job_id.
CREATE FUNCTION queuety.admit(s queuety.scope, job_id bigint, slots integer, cost numeric, rate numeric)
RETURNS queuety.scope LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    v_reservation queuety.reservation;
BEGIN
    s.active_jobs := s.active_jobs + slots;
    s.active_units := s.active_units + cost;
    s.rate_used := s.rate_used + rate;
    s.rate_total := s.rate_total + rate;
    FOREACH v_reservation IN ARRAY coalesce(s.reservations, '{}') LOOP
        IF v_reservation.job_id = job_id THEN
            s.reservations := nullif(array_remove(s.reservations, v_reservation), '{}');
        END IF;
    END LOOP;
    RETURN s;
END $$;

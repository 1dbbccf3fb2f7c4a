CREATE FUNCTION queuety.quarter_of(at timestamptz)
RETURNS timestamptz LANGUAGE sql STABLE AS $$
    SELECT date_bin('15 minutes', at, timestamptz 'epoch')
$$;

-- The start of the calendar period that holds a moment. Where the clocks go back to midnight, PostgreSQL takes the
-- second midnight, which for an hour is still to come. That hour belongs to the period before.
CREATE FUNCTION queuety.period_start(per text, timezone text, at timestamptz)
RETURNS timestamptz LANGUAGE sql STABLE AS $$
    SELECT date_trunc(per, CASE WHEN date_trunc(per, at, timezone) > at THEN at - interval '2 hours' ELSE at END, timezone)
$$;

CREATE TYPE queuety.balance AS (
    "limit" bigint, spent bigint, unsettled bigint, remaining bigint, resets_at timestamptz,
    allowance bigint, credit bigint, per text, timezone text, allowance_name text
);

-- An account's allowance, and its use in the period that holds `at`. With no period, the use is that of all time.
-- An exact name wins over a pattern, and a longer pattern over a shorter. Under one name, what was set wins over
-- what was declared.
CREATE FUNCTION queuety.balance_of(account text, at timestamptz)
RETURNS queuety.balance LANGUAGE plpgsql STABLE SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    v queuety.balance;
    v_start timestamptz;
BEGIN
    SELECT amount, per, timezone, name || CASE WHEN is_pattern THEN '*' ELSE '' END
    INTO v.allowance, v.per, v.timezone, v.allowance_name FROM (
        SELECT * FROM queuety.allowances WHERE NOT is_pattern AND name = account
        UNION ALL
        SELECT * FROM queuety.allowances WHERE is_pattern AND starts_with(account, name)
    ) AS found ORDER BY is_pattern, length(name) DESC, is_declared LIMIT 1;
    v_start := queuety.period_start(v.per, v.timezone, at);
    v.resets_at := (date_trunc(v.per, v_start AT TIME ZONE v.timezone) + ('1 ' || v.per)::interval) AT TIME ZONE v.timezone;

    -- An account that has no reading in the period has not been used in it.
    SELECT m.spend - coalesce(before.spend, 0), m.unsettled - coalesce(before.unsettled, 0), a.credit - coalesce(before.credit, 0)
    INTO v.spent, v.unsettled, v.credit
    FROM queuety.accounts AS a JOIN queuety.meters AS m ON m.id = a.meter_id LEFT JOIN LATERAL (
        SELECT * FROM queuety.account_readings AS r WHERE r.meter_id = a.meter_id AND r.at >= v_start ORDER BY r.at LIMIT 1
    ) AS before ON true
    WHERE a.name = account AND (v_start IS NULL OR before.at IS NOT NULL);
    IF NOT FOUND THEN
        v.spent := 0;
        v.unsettled := 0;
        v.credit := 0;
    END IF;
    v."limit" := least(v.allowance::numeric + v.credit, CASE WHEN v.allowance IS NOT NULL THEN 9223372036854775807 END);
    v.remaining := CASE WHEN v.spent > v."limit" THEN 0 ELSE v."limit" - v.spent END;
    RETURN v;
END $$;

-- Notes the totals of these accounts, unless that was done in this quarter of an hour. The caller has locked their
-- meters, and is about to change them. If the clock has stepped back, a later reading holds the totals of that time.
CREATE FUNCTION queuety.take_readings(accounts text[], at timestamptz)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_quarter timestamptz := queuety.quarter_of(at);
BEGIN
    INSERT INTO queuety.account_readings (meter_id, at, spend, unsettled, credit)
    SELECT m.id, v_quarter, coalesce(next.spend, m.spend), coalesce(next.unsettled, m.unsettled), coalesce(next.credit, a.credit)
    FROM queuety.accounts AS a JOIN queuety.meters AS m ON m.id = a.meter_id LEFT JOIN LATERAL (
        SELECT * FROM queuety.account_readings AS r WHERE r.meter_id = m.id AND r.at >= v_quarter ORDER BY r.at LIMIT 1
    ) AS next ON true
    WHERE a.name = ANY (accounts) AND next.at IS DISTINCT FROM v_quarter;
END $$;

-- Adds credit to an account. Returns false, and adds nothing, if the account has had that key before.
CREATE FUNCTION queuety.credit_account(account_name text, amount bigint, key text)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    v_meter bigint;
    v_now timestamptz;
BEGIN
    PERFORM queuety.create_meters('{}', ARRAY[account_name]);
    SELECT m.id INTO v_meter FROM queuety.accounts AS a JOIN queuety.meters AS m ON m.id = a.meter_id
    WHERE a.name = account_name FOR NO KEY UPDATE OF m;
    IF key IS NOT NULL THEN
        INSERT INTO queuety.credit_keys VALUES (account_name, key) ON CONFLICT DO NOTHING;
        IF NOT FOUND THEN
            RETURN false;
        END IF;
    END IF;
    v_now := queuety.now();
    PERFORM queuety.take_readings(ARRAY[account_name], v_now);
    UPDATE queuety.accounts SET credit = credit + amount WHERE name = account_name;
    UPDATE queuety.account_readings SET credit = credit + amount WHERE meter_id = v_meter AND at > v_now;
    PERFORM queuety.wake_charges(ARRAY[v_meter]);
    RETURN true;
END $$;

-- Stores allowances. The one with no amount is removed instead. An allowance in a time zone that the server doesn't
-- know would fail every charge, so each zone is tried here first.
CREATE FUNCTION queuety.set_allowances(changes jsonb)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v queuety.allowances;
BEGIN
    FOR v IN SELECT * FROM jsonb_populate_recordset(NULL::queuety.allowances, changes) ORDER BY is_pattern, name, is_declared LOOP
        IF v.amount IS NULL THEN
            DELETE FROM queuety.allowances WHERE (is_pattern, name, is_declared) = (v.is_pattern, v.name, v.is_declared);
        ELSE
            PERFORM queuety.period_start('day', v.timezone, queuety.now());
            INSERT INTO queuety.allowances AS old VALUES (v.*) ON CONFLICT (is_pattern, name, is_declared) DO UPDATE
            SET amount = v.amount, per = v.per, timezone = v.timezone WHERE old IS DISTINCT FROM excluded;
        END IF;
    END LOOP;
END $$;

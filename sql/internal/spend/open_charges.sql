-- A charge is open until it is settled, or its permit, attempt or lease ends. Its amount may still come down, so a
-- charge that would fit but for open ones waits for them.

-- The rows of open_charges whose holder is still there.
CREATE VIEW queuety.held_charges AS
SELECT o.* FROM queuety.open_charges AS o WHERE EXISTS (
    SELECT FROM queuety.jobs AS j WHERE j.id = o.holder_id AND (o.claim IS NULL OR j.claim = o.claim)
        AND NOT EXISTS (SELECT FROM queuety.workers AS w WHERE w.id = j.worker_id AND w.lease_until < queuety.stable_now()));

-- Returns whether that changed any of them.
CREATE FUNCTION queuety.mark_stalled(ids bigint[], are_stalled boolean)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    UPDATE queuety.open_charges SET is_stalled = are_stalled WHERE id = ANY (ids) AND is_stalled <> are_stalled;
    RETURN FOUND;
END $$;

-- The jobs and runs whose results are awaited by the task that could settle an open charge.
CREATE TYPE queuety.awaited_results AS (id bigint, jobs bigint[], runs bigint[]);

-- Of several notes on one charge, the last holds.
CREATE FUNCTION queuety.note_awaited(awaited jsonb)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE queuety.open_charges AS o SET awaited_jobs = a.jobs, awaited_runs = a.runs
    FROM (
        SELECT DISTINCT ON (id) * FROM jsonb_populate_recordset(NULL::queuety.awaited_results, awaited) WITH ORDINALITY
        ORDER BY id, ordinality DESC
    ) AS a WHERE o.id = a.id;
END $$;

-- The open charges of those who await the result of this request's job, or of its run or a run above that.
CREATE FUNCTION queuety.find_awaiting(request queuety.charge_request)
RETURNS bigint[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        WITH RECURSIVE above AS (
            SELECT request.run_id AS id
            UNION ALL
            SELECT (SELECT parent_id FROM queuety.runs WHERE runs.id = above.id) FROM above WHERE id IS NOT NULL
        )
        SELECT array_agg(id) FROM queuety.open_charges
        WHERE request.job_id = ANY (awaited_jobs) OR awaited_runs && ARRAY(SELECT id FROM above));
END $$;

-- A meter's limit, with how much of its use is open, and whether somebody who isn't waiting could close any of that.
CREATE TYPE queuety.open_use AS (id bigint, budget text, allowed numeric, used numeric, open numeric, can_close boolean);

-- An open charge of an account's earlier period is no part of this one's use, and settling it would free nothing.
CREATE FUNCTION queuety.find_open_use(limits queuety.meter_limit[], at timestamptz)
RETURNS queuety.open_use[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        WITH periods AS MATERIALIZED (
            SELECT a.meter_id, queuety.period_start(b.per, b.timezone, at) AS start
            FROM unnest(limits) AS l JOIN queuety.accounts AS a ON a.meter_id = l.id, queuety.balance_of(a.name, at) AS b
        ), sums AS MATERIALIZED (
            SELECT meter_id, sum(o.amount) AS open, bool_or(NOT o.is_stalled) AS can_close
            FROM queuety.held_charges AS o, unnest(o.meter_ids) AS meter_id
            WHERE o.amount > 0 AND meter_id = ANY (ARRAY(SELECT id FROM unnest(limits)))
                AND NOT EXISTS (SELECT FROM periods AS p WHERE p.meter_id = meter_id.meter_id AND o.made_at < p.start)
            GROUP BY meter_id
        )
        SELECT ROW(l.id, l.budget, l.allowed, l.used, coalesce(open, 0), coalesce(can_close, false))::queuety.open_use
        FROM unnest(limits) AS l LEFT JOIN sums ON sums.meter_id = l.id);
END $$;

-- Decides the requests at `positions`, which did not fit. One is refused if it doesn't fit beside the closed charges,
-- or if all who could close theirs are themselves waiting. Otherwise it waits. They are decided one at a time, so
-- that of those who wait for each other only one is refused.
CREATE FUNCTION queuety.wait_or_refuse(
    requests queuety.charge_request[], replies queuety.charge_reply[], positions integer[], meters bigint[], at timestamptz
) RETURNS queuety.charge_reply[] LANGUAGE plpgsql AS $$
DECLARE
    v_limits queuety.meter_limit[] := queuety.find_meter_limits(meters, at);
    v_uses queuety.open_use[];
    v_request queuety.charge_request;
    v_reply queuety.charge_reply;
    v_is_any_awaiting boolean := EXISTS (SELECT FROM queuety.open_charges WHERE coalesce(awaited_jobs, awaited_runs) IS NOT NULL);
    v_awaiting bigint[];
    k integer;
BEGIN
    FOREACH k IN ARRAY positions LOOP
        v_request := requests[k];
        v_awaiting := CASE WHEN v_is_any_awaiting THEN queuety.find_awaiting(v_request) END;
        v_request.stalls := v_request.stalls || v_awaiting;
        IF v_request.stalls IS NOT NULL AND queuety.mark_stalled(v_request.stalls, true) OR v_uses IS NULL THEN
            v_uses := queuety.find_open_use(v_limits, at);
        END IF;
        -- A refusal by any meter wins over a wait. The run's own limit is named first, and the account's last.
        SELECT CASE WHEN is_refused THEN 'refused' ELSE 'waits' END, NULL, id, budget, allowed, needed, v_awaiting INTO v_reply
        FROM (
            SELECT u.id, u.budget, u.allowed + queuety.extra_room(v_request, u.budget) AS allowed,
                u.used + v_request.amount AS needed, u.open, u.can_close
            FROM unnest(v_uses) AS u WHERE u.id = ANY (v_request.meter_ids)
        ) AS own, LATERAL (SELECT needed - open > allowed OR NOT can_close AS is_refused) AS decided
        WHERE needed > allowed ORDER BY is_refused DESC, array_position(v_request.meter_ids, id) LIMIT 1;
        replies[k] := v_reply;
        IF v_reply.verdict = 'refused' AND v_request.stalls IS NOT NULL AND queuety.mark_stalled(v_request.stalls, false) THEN
            v_uses := NULL;
        END IF;
    END LOOP;
    UPDATE queuety.meters SET has_waiters = true
    WHERE id = ANY (ARRAY(SELECT meter_id FROM unnest(replies) WHERE verdict = 'waits')) AND NOT has_waiters;
    RETURN replies;
END $$;

-- The end of an open charge. `labels` are added to its own. With an amount it is settled. With none, its amount
-- stands, unsettled. One that is withdrawn leaves the ledger, since what it was for never began.
-- `meter_ids` is filled in by store_charges.
CREATE TYPE queuety.charge_ending AS (id bigint, amount bigint, labels jsonb, is_withdrawn boolean, meter_ids bigint[]);

-- Applies endings, at most one for each charge. Applying one again changes nothing. The caller has locked the meters.
CREATE FUNCTION queuety.end_charges(endings queuety.charge_ending[])
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_changes queuety.meter_change[];
BEGIN
    WITH ended AS MATERIALIZED (
        SELECT e.*, c.at, c.amount AS old_amount, CASE WHEN c.is_settled THEN 0 ELSE c.amount END AS old_unsettled
        FROM unnest(endings) AS e JOIN queuety.charges AS c ON c.id = e.id
        WHERE e.amount IS NOT NULL OR e.labels IS NOT NULL OR e.is_withdrawn
    ), closed AS (
        DELETE FROM queuety.open_charges WHERE id = ANY (ARRAY(SELECT id FROM unnest(endings)))
    ), withdrawn AS (
        DELETE FROM queuety.charges WHERE id = ANY (ARRAY(SELECT id FROM ended WHERE is_withdrawn))
    ), settled AS (
        UPDATE queuety.charges AS c SET amount = coalesce(e.amount, c.amount), is_settled = c.is_settled OR e.amount IS NOT NULL,
            labels = CASE WHEN c.is_erased IS NULL THEN coalesce(c.labels || e.labels, c.labels, e.labels) END
        FROM ended AS e WHERE c.id = e.id AND e.is_withdrawn IS NOT TRUE
    )
    SELECT array_agg(ROW(meter_ids, at, CASE WHEN is_withdrawn THEN 0 ELSE amount END - old_amount, -old_unsettled)::queuety.meter_change)
    INTO v_changes FROM ended WHERE meter_ids <> '{}' AND (amount IS NOT NULL OR is_withdrawn);
    IF v_changes IS NOT NULL THEN
        PERFORM queuety.change_meters(v_changes);
    END IF;
END $$;

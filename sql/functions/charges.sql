-- Whether a job is still this claim's to run.
CREATE OR REPLACE FUNCTION queuety.holds_claim(job_id bigint, job_claim bigint)
RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((SELECT claim = job_claim AND stop_reason IS NULL FROM queuety.jobs WHERE id = job_id), false);
END $$;

-- Adds to the spend of a run and its trees. Returns NULL, or the [budget, limit, needed] that refused it.
CREATE OR REPLACE FUNCTION queuety.add_spend(run bigint, amount bigint, is_checked boolean)
RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    v record;
    v_refusal json;
BEGIN
    SELECT spend, trees, (
        SELECT (d.limits || coalesce(r.progress::jsonb -> 'limits', '{}')) ->> 'max_spend'
        FROM queuety.definitions AS d WHERE d.hash = r.definition
    )::bigint AS max_spend INTO v FROM queuety.runs AS r WHERE id = run FOR NO KEY UPDATE;
    IF is_checked AND amount > 0 AND v.spend::numeric + amount > v.max_spend THEN
        RETURN json_build_array('max_spend', v.max_spend, v.spend::numeric + amount);
    END IF;
    IF v.trees IS NOT NULL THEN
        v_refusal := queuety.count_in_trees(v.trees, 0, 0, amount, 0, is_checked, true);
    END IF;
    UPDATE queuety.runs SET spend = spend + amount WHERE id = run AND v_refusal IS NULL;
    RETURN v_refusal;
END $$;

-- Stores a charge. Both results are NULL if the job is no longer this claim's.
CREATE OR REPLACE FUNCTION queuety.charge(
    job bigint, job_claim bigint, run bigint, amount bigint, is_checked boolean, OUT id bigint, OUT refusal text
) LANGUAGE plpgsql SET enable_seqscan = off AS $$
BEGIN
    -- A run's jobs are cancelled under its lock, so the claim is checked after that is taken.
    PERFORM FROM queuety.runs AS r WHERE r.id = run FOR NO KEY UPDATE;
    IF NOT queuety.holds_claim(job, job_claim) THEN
        RETURN;
    END IF;
    IF run IS NOT NULL THEN
        refusal := queuety.add_spend(run, amount, is_checked);
    END IF;
    IF refusal IS NULL THEN
        INSERT INTO queuety.charges AS c (job_id, run_id, amount) VALUES (job, run, amount) RETURNING c.id INTO id;
    END IF;
END $$;

CREATE OR REPLACE FUNCTION queuety.settle_charge(charge_id bigint, run bigint, actual bigint)
RETURNS void LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    v_amount bigint;
BEGIN
    PERFORM FROM queuety.runs WHERE id = run FOR NO KEY UPDATE;
    SELECT amount INTO v_amount FROM queuety.charges WHERE id = charge_id FOR UPDATE;
    IF FOUND AND run IS NOT NULL THEN
        PERFORM queuety.add_spend(run, actual - v_amount, false);
    END IF;
    UPDATE queuety.charges SET amount = actual WHERE id = charge_id;
END $$;

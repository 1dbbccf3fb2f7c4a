-- Whether a job is still this claim's to run.
CREATE FUNCTION queuety.holds_claim(job_id bigint, job_claim bigint)
RETURNS boolean LANGUAGE plpgsql STABLE SET enable_seqscan = off AS $$
BEGIN
    RETURN coalesce((SELECT claim = job_claim AND stop_reason IS NULL FROM queuety.jobs WHERE id = job_id), false);
END $$;

-- Adds to the spend of a run and its trees, all or none. Returns NULL, or the [budget, limit, needed]
-- that refused it.
CREATE FUNCTION queuety.add_spend(run bigint, amount bigint, is_checked boolean)
RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    v_trees bigint[];
    v_id bigint;
    v_limit bigint;
    v_needed numeric;
BEGIN
    SELECT trees, (
        SELECT (d.limits || coalesce(r.progress::jsonb -> 'limits', '{}')) ->> 'max_spend'
        FROM queuety.definitions AS d WHERE d.hash = r.definition
    )::bigint INTO v_trees, v_limit FROM queuety.runs AS r WHERE id = run;
    INSERT INTO queuety.meters VALUES (run, 0) ON CONFLICT DO NOTHING;
    -- The run's meter, then its trees' from the outermost in, so that every charge locks in one order.
    FOREACH v_id IN ARRAY run || v_trees LOOP
        SELECT spend::numeric + amount INTO v_needed FROM queuety.meters WHERE id = v_id FOR NO KEY UPDATE;
        IF v_id <> run THEN
            v_limit := (SELECT max_tree_spend FROM queuety.trees WHERE id = v_id);
        END IF;
        IF is_checked AND amount > 0 AND v_needed > v_limit THEN
            RETURN json_build_array(CASE v_id WHEN run THEN 'max_spend' ELSE 'max_tree_spend' END, v_limit, v_needed);
        END IF;
    END LOOP;
    UPDATE queuety.meters SET spend = spend + amount WHERE id = ANY (run || v_trees);
    RETURN NULL;
END $$;

-- Stores a charge. Both results are NULL if the job is no longer this claim's.
CREATE FUNCTION queuety.charge(
    job bigint, job_claim bigint, run bigint, amount bigint, is_checked boolean, OUT id bigint, OUT refusal text
) LANGUAGE plpgsql SET enable_seqscan = off AS $$
BEGIN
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

CREATE FUNCTION queuety.settle_charge(charge_id bigint, run bigint, actual bigint)
RETURNS void LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    v_amount bigint;
BEGIN
    SELECT amount INTO v_amount FROM queuety.charges WHERE id = charge_id FOR UPDATE;
    IF FOUND AND run IS NOT NULL THEN
        PERFORM queuety.add_spend(run, actual - v_amount, false);
    END IF;
    UPDATE queuety.charges SET amount = actual WHERE id = charge_id;
END $$;

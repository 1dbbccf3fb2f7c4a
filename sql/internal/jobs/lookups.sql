-- Lookups by id. A plan that a connection made while the table was small would read a whole backlog.
CREATE FUNCTION queuety.cancel_lone_job(job_id bigint, reason text)
RETURNS integer LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN queuety.cancel_jobs(ARRAY(SELECT id FROM queuety.jobs WHERE id = job_id AND run_id IS NULL), reason)
        + queuety.cancel_buried_holders(ARRAY[job_id]);
END $$;

CREATE FUNCTION queuety.has_job(job_id bigint)
RETURNS boolean LANGUAGE plpgsql STABLE SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN EXISTS (SELECT FROM queuety.jobs WHERE id = job_id) OR EXISTS (SELECT FROM queuety.finished_jobs WHERE id = job_id);
END $$;

CREATE FUNCTION queuety.read_attachment(owner bigint, of_kind text, of_name text)
RETURNS SETOF text LANGUAGE plpgsql STABLE SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN QUERY SELECT value FROM queuety.attachments WHERE owner_id = owner AND kind = of_kind AND name = of_name;
END $$;

CREATE FUNCTION queuety.read_payload(job_id bigint)
RETURNS SETOF text LANGUAGE plpgsql STABLE SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN QUERY SELECT payload FROM queuety.jobs WHERE id = job_id;
END $$;

CREATE FUNCTION queuety.read_state(run_id bigint)
RETURNS SETOF text LANGUAGE plpgsql STABLE SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN QUERY SELECT coalesce(state, initial_state) FROM queuety.runs WHERE id = run_id;
END $$;

CREATE FUNCTION queuety.lock_run(run_id bigint)
RETURNS void LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    PERFORM FROM queuety.runs WHERE id = run_id FOR NO KEY UPDATE;
END $$;

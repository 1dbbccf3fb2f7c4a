-- The claims whose handlers may still store things: their jobs were neither cancelled nor taken back. A lookup here
-- ends in OFFSET 0, so that it stays one probe by id for each row, and is never planned as a read of all jobs.
CREATE VIEW queuety.live_claims AS
SELECT id AS job_id, claim, run_id, step_name, index, attempts FROM queuety.jobs WHERE stop_reason IS NULL;

-- Whether a job is still this claim's to run.
CREATE FUNCTION queuety.holds_claim(job bigint, job_claim bigint)
RETURNS boolean LANGUAGE plpgsql STABLE SET enable_seqscan = off AS $$
BEGIN
    RETURN EXISTS (SELECT FROM queuety.live_claims WHERE job_id = job AND claim = job_claim);
END $$;

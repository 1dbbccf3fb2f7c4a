-- A checkpoint, a job's progress or an artifact. `job_id` and `claim` are those of the handler that stores it.
CREATE TYPE queuety.attachment AS (job_id bigint, claim bigint, owner_id bigint, kind text, name text, value text);

-- Stores attachments, and returns for each whether its claim still held. Of several with one name, the last stays.
-- They are written in one order, so two batches can't deadlock.
-- OFFSET 0 keeps the planner from making the check of claims a join, so each is one lookup by id.
CREATE FUNCTION queuety.store_attachments(attachments jsonb)
RETURNS boolean[] LANGUAGE plpgsql AS $$
DECLARE
    v_stored boolean[];
BEGIN
    WITH given AS MATERIALIZED (
        SELECT a.*, EXISTS (SELECT FROM queuety.live_claims WHERE job_id = a.job_id AND claim = a.claim OFFSET 0) AS is_held
        FROM jsonb_populate_recordset(NULL::queuety.attachment, attachments) WITH ORDINALITY AS a
    ), stored AS (
        INSERT INTO queuety.attachments (owner_id, kind, name, value)
        SELECT DISTINCT ON (owner_id, kind, name) owner_id, kind, name, value FROM given WHERE is_held
        ORDER BY owner_id, kind, name, ordinality DESC
        ON CONFLICT (owner_id, kind, name) DO UPDATE SET value = excluded.value
    )
    SELECT array_agg(is_held ORDER BY ordinality) INTO v_stored FROM given;
    RETURN v_stored;
END $$;

-- A value of more than 16 KiB is left out, for its reader to fetch alone. So a batch's reply stays small.
CREATE TYPE queuety.found_attachment AS (is_stored boolean, value text);

CREATE FUNCTION queuety.find_attachments(wanted jsonb)
RETURNS queuety.found_attachment[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT ROW(a.value IS NOT NULL, CASE WHEN octet_length(a.value) <= 16384 THEN a.value END)::queuety.found_attachment
        FROM jsonb_populate_recordset(NULL::queuety.attachment, wanted) WITH ORDINALITY AS w
        LEFT JOIN queuety.attachments AS a ON (a.owner_id, a.kind, a.name) = (w.owner_id, w.kind, w.name)
        ORDER BY w.ordinality);
END $$;

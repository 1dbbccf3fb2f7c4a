CREATE TABLE jobs (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    key bigint NOT NULL,
    run_id bigint,
    claimed boolean NOT NULL DEFAULT false
);
CREATE INDEX ON jobs (id) WHERE NOT claimed;
CREATE TABLE completed_jobs (id bigint, key bigint);
CREATE TABLE runs (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, steps_left integer NOT NULL);
CREATE TABLE slots AS SELECT 0 AS used;

-- Completes the jobs in `done`, moves their runs on, and claims up to `room` more, in one commit.
CREATE FUNCTION exchange(done bigint[], room integer, shared_limit integer) RETURNS SETOF jobs
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off SET enable_mergejoin = off
SET jit = off SET plan_cache_mode = force_generic_plan
AS $$
DECLARE
    taken integer;
BEGIN
    IF cardinality(done) > 0 THEN
        WITH ended AS (
            DELETE FROM jobs WHERE id = ANY (done) RETURNING id, key, run_id
        ), kept AS (
            INSERT INTO completed_jobs SELECT id, key FROM ended
        ), moved AS (
            UPDATE runs SET steps_left = steps_left - 1 FROM ended WHERE runs.id = ended.run_id
            RETURNING runs.id, steps_left, key
        )
        INSERT INTO jobs (key, run_id) SELECT key + 1, id FROM moved WHERE steps_left > 0;
    END IF;
    IF shared_limit IS NOT NULL THEN
        SELECT shared_limit - used + cardinality(done) INTO room FROM slots FOR UPDATE;
    END IF;
    RETURN QUERY
        UPDATE jobs SET claimed = true
        WHERE id = ANY (ARRAY(SELECT id FROM jobs WHERE NOT claimed ORDER BY id LIMIT room FOR UPDATE SKIP LOCKED))
        RETURNING *;
    IF shared_limit IS NOT NULL THEN
        GET DIAGNOSTICS taken = ROW_COUNT;
        UPDATE slots SET used = used - cardinality(done) + taken;
    END IF;
END
$$;

-- Lanes that survey_lanes may not reach, because it stops after the first hundred. Given a search in lower case, these
-- are the lanes whose queue, group or handler contains it. Otherwise they are the longest lanes.
CREATE FUNCTION queuety.survey_further_lanes(search text) RETURNS TABLE (
    queue text, priority smallint, concurrency_group text, handler text, job_id bigint, jobs bigint,
    is_capped boolean, since timestamptz
) LANGUAGE plpgsql STABLE ROWS 20 SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
#variable_conflict use_column
DECLARE
    v_sampled_pages constant integer := 400;
    v_pages bigint := greatest(1, pg_relation_size('queuety.jobs') / current_setting('block_size')::integer);
    v_lanes text[];
    v_lane text COLLATE "C";
    v_left integer := 50000;
    v_cap integer;
BEGIN
    IF search IS NULL THEN
        -- A long lane fills many pages, so a sample of the pages finds it, however large the table is.
        -- The seed is fixed, so that the list doesn't change from one look to the next.
        v_lanes := ARRAY(
            SELECT (SELECT lane FROM queuety.pending_jobs WHERE id = longest.id)
            FROM (
                SELECT min(id) AS id, count(*) AS seen
                FROM queuety.jobs TABLESAMPLE SYSTEM (least(100, 100.0 * v_sampled_pages / v_pages)) REPEATABLE (0)
                WHERE status = 'pending' AND NOT queuety.is_permit_queue(queue)
                GROUP BY queue, priority, concurrency_group, uses_groups, handler
                HAVING count(*) > 1 ORDER BY seen DESC, id LIMIT 20
            ) AS longest ORDER BY seen DESC);
    ELSE
        -- This skips from lane to lane in the index, so it reads one job of each.
        v_lanes := ARRAY(
            WITH RECURSIVE heads AS (
                (SELECT lane, ARRAY[queue, concurrency_group, handler] || uses_groups AS names FROM queuety.pending_jobs
                ORDER BY lane, place LIMIT 1)
                UNION ALL
                SELECT next.* FROM heads, LATERAL (
                    SELECT lane, ARRAY[queue, concurrency_group, handler] || uses_groups FROM queuety.pending_jobs
                    WHERE lane > heads.lane ORDER BY lane, place LIMIT 1
                ) AS next
            )
            SELECT lane FROM heads WHERE queuety.has_text(search, VARIADIC names) AND NOT queuety.is_permit_queue(names[1])
            LIMIT 100);
    END IF;
    FOREACH v_lane IN ARRAY v_lanes LOOP
        v_cap := least(10000, greatest(v_left, 100));
        SELECT count(*) INTO jobs FROM (SELECT FROM queuety.pending_jobs WHERE lane = v_lane LIMIT v_cap + 1) AS counted;
        is_capped := jobs > v_cap;
        jobs := least(jobs, v_cap);
        v_left := v_left - jobs;
        SELECT queue, priority, coalesce(concurrency_group, uses_groups[1]), handler, id, due_at
        INTO queue, priority, concurrency_group, handler, job_id, since
        FROM queuety.pending_jobs WHERE lane = v_lane ORDER BY lane, place LIMIT 1;
        RETURN NEXT;
    END LOOP;
END $$;

-- Whether any of the names contains the search, which is in lower case. With no search, everything matches.
CREATE FUNCTION queuety.has_text(search text, VARIADIC names text[])
RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT search IS NULL OR strpos(lower(array_to_string(names, E'\n') COLLATE "default"), search) > 0
$$;

-- The jobs and permits that wait, counted together where they wait alike, and numbered from the largest backlog. What
-- is not due comes last. A row with no handler stands for all of a queue's jobs that are not listed.
CREATE FUNCTION queuety.survey_waiting(search text) RETURNS TABLE (
    queue text, priority smallint, concurrency_group text, handler text, job_id bigint, jobs bigint,
    is_capped boolean, since timestamptz, ordered_by text, rank bigint
) LANGUAGE sql STABLE SECURITY DEFINER ROWS 20 SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    WITH first_lanes AS (
        SELECT * FROM queuety.survey_lanes() WHERE search IS NULL
    ), further_lanes AS (
        SELECT * FROM queuety.survey_further_lanes(search)
    ), found AS (
        -- A lane that both have found keeps the higher of its two counts.
        (SELECT DISTINCT ON (job_id) *, NULL::text AS ordered_by, false AS is_later
        FROM (TABLE first_lanes UNION ALL TABLE further_lanes) AS lanes
        WHERE job_id IS NOT NULL ORDER BY job_id, jobs DESC)
        UNION ALL
        SELECT queue, NULL, concurrency_group, handler, job_id, jobs, is_capped, since, ordered_by,
            kind IN ('scheduled', 'backoff', 'debounce', 'blocked')
        FROM queuety.survey_parked(search) WHERE kind <> 'buried'
        UNION ALL
        SELECT '(permits)', priority, uses_groups[1]::text COLLATE "default", '(permit)', min(id), count(*), false, min(since), NULL, false
        FROM queuety.waiting_permits WHERE queuety.has_text(search, VARIADIC uses_groups || 'permits'::text)
        GROUP BY priority, uses_groups
    ), ranked AS (
        SELECT *, row_number() OVER (PARTITION BY is_later ORDER BY jobs DESC, job_id) <= 150 AS is_listed FROM found
    ), unlisted AS (
        SELECT queue, jobs, is_capped, since FROM ranked WHERE NOT is_listed
        UNION ALL
        -- The further lanes were counted among the rest of their queue, so they are taken off it.
        SELECT queue, greatest(is_capped::integer, jobs - (
            SELECT coalesce(sum(jobs), 0) FROM further_lanes AS further
            WHERE queue = rest.queue AND NOT EXISTS (SELECT FROM first_lanes WHERE job_id = further.job_id))), is_capped, since
        FROM first_lanes AS rest WHERE job_id IS NULL
    )
    SELECT queue, priority, concurrency_group, handler, job_id, jobs, is_capped, since, ordered_by,
        row_number() OVER (ORDER BY is_later, job_id IS NULL, jobs DESC, job_id, queue)
    FROM (
        SELECT * FROM ranked WHERE is_listed
        UNION ALL
        SELECT queue, NULL, NULL, NULL, NULL, sum(jobs)::bigint, bool_or(is_capped), min(since), NULL, false, false
        FROM unlisted GROUP BY queue HAVING sum(jobs) > 0
    ) AS shown
$$;

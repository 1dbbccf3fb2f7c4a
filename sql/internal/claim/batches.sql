-- A batch is some consecutive jobs of one lane. Its first job is admitted for all of them, and holds the units.
CREATE TYPE queuety.batch AS (first_tid tid, tids tid[]);

-- The same for items that may share a batch, beyond what their lane has in common. NULL for a job that is no item.
CREATE FUNCTION queuety.batch_key(s queuety.job_spec, run_id bigint DEFAULT NULL)
RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN s.is_item THEN hash_record_extended(ROW(
        s.account COLLATE "C", run_id, s.parent_run_id, s.is_cleanup IS TRUE, s.cost_units, s.rate_units, s.uses_units, s.timeout), 0) END
$$;

-- Turns the candidates of batch handlers into batches. A lane's nth candidate becomes its nth batch, if that is full or
-- its first job has waited long enough. Otherwise `lane_waits` has the seconds until it has. A job with no batch key runs singly.
--
-- `sizes` and `waits` have an entry for each of the worker's handlers, which is NULL unless it takes batches.
CREATE FUNCTION queuety.form_batches(
    offered queuety.candidate[], lanes queuety.lane[], rules queuety.lane_rules[], sizes integer[], waits double precision[],
    at timestamptz, OUT candidates queuety.candidate[], OUT batches queuety.batch[], OUT lane_waits double precision[],
    OUT has_more boolean
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_most_items constant integer := 1000;
    v_item_count integer := 0;
    v_job queuety.candidate;
    v_handler integer;
    v_size integer;
    v_next_places bigint[];
    v_is_ended boolean[];
    v_items record;
    v_wait double precision;
BEGIN
    has_more := false;
    FOREACH v_job IN ARRAY offered LOOP
        v_handler := (rules[v_job.lane_number]).handler_number;
        IF sizes[v_handler] IS NOT NULL THEN
            CONTINUE WHEN v_is_ended[v_job.lane_number];
            -- A claim's reply stays small. What comes after must not overtake, so it waits for the next claim too.
            has_more := v_item_count >= v_most_items;
            EXIT WHEN has_more;
            v_size := CASE WHEN (lanes[v_job.lane_number]).batch_key IS NULL THEN 1 ELSE sizes[v_handler] END;
            SELECT array_agg(tid) AS tids, array_agg(id) AS ids, max(place) AS last_place, sum(bytes) AS bytes, min(due_at) AS due_at
            INTO v_items FROM (
                -- A batch ends early where its payloads pass 64 MiB.
                SELECT *, sum(bytes) OVER (ORDER BY place) - bytes AS bytes_before FROM (
                    SELECT tid, id, place, bytes, due_at FROM queuety.pending_jobs
                    WHERE lane = (lanes[v_job.lane_number]).key AND place >= greatest(v_next_places[v_job.lane_number], v_job.place)
                    ORDER BY place LIMIT v_size
                ) AS oldest
            ) AS counted WHERE bytes_before < 64 * 1024 * 1024;
            -- An item that seems to come from the future was dispatched before the clock stepped back, and waits no longer.
            v_wait := CASE WHEN cardinality(v_items.tids) < v_size AND v_items.bytes < 64 * 1024 * 1024
                AND v_items.due_at < at + interval '1 second'
                THEN waits[v_handler] - date_part('epoch', at - v_items.due_at) END;
            IF v_items.tids IS NULL OR v_wait > 0 THEN
                v_is_ended[v_job.lane_number] := true;
                lane_waits[v_job.lane_number] := v_wait;
                CONTINUE;
            END IF;
            v_job.id := v_items.ids[1];
            v_job.tid := v_items.tids[1];
            v_job.place := v_items.last_place;
            v_job.bytes := v_items.bytes;
            v_next_places[v_job.lane_number] := v_items.last_place + 1;
            v_item_count := v_item_count + cardinality(v_items.tids);
            batches := batches || ROW(v_job.tid, v_items.tids)::queuety.batch;
        END IF;
        candidates := candidates || v_job;
    END LOOP;
END $$;

-- Claims the batches whose first jobs were admitted. `sizes` says how `items` divides into batches, and `admitted` comes
-- back with only the jobs that are in none.
CREATE FUNCTION queuety.take_batches(
    batches queuety.batch[], worker bigint, token bigint, at timestamptz, INOUT admitted tid[],
    OUT items tid[], OUT sizes integer[]
) LANGUAGE plpgsql AS $$
DECLARE
    v_batch queuety.batch;
    v_tids tid[];
BEGIN
    FOREACH v_batch IN ARRAY coalesce(batches, '{}') LOOP
        CONTINUE WHEN NOT coalesce(v_batch.first_tid = ANY (admitted), false);
        admitted := array_remove(admitted, v_batch.first_tid);
        v_tids := queuety.lock_admitted_jobs(v_batch.tids);
        CONTINUE WHEN v_tids = '{}';
        items := items || queuety.take_jobs(v_tids, worker, token, at, (SELECT id FROM queuety.jobs WHERE ctid = v_tids[1]));
        sizes := sizes || cardinality(v_tids);
    END LOOP;
END $$;

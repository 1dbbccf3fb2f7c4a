-- oldest code: 4

-- Work can draw on several groups. The two arrays run side by side, in the order of the `uses` option.
ALTER TABLE queuety.jobs ADD uses_groups text[] COLLATE "C", ADD uses_units bigint[];
ALTER TABLE queuety.finished_jobs ADD uses_groups text[] COLLATE "C", ADD uses_units bigint[],
    ADD is_unfilled boolean NOT NULL DEFAULT false;     -- it ended before a worker had filled in its templates
UPDATE queuety.finished_jobs SET is_unfilled = true WHERE status <> 'completed' AND run_id IS NULL AND cost_units = 0;

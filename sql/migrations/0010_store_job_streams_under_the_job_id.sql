-- The stream of a job that belongs to no run has the job's own id. 0.1.0 stored that id negated. The primary key
-- finds these rows, so the chunks of runs are not read.
UPDATE queuety.chunks SET stream_id = job_id WHERE stream_id < 0;

ALTER TABLE queuety.chunks
    ADD CONSTRAINT chunks_of_a_lone_job_are_in_its_stream CHECK (run_id IS NOT NULL OR stream_id = job_id) NOT VALID;

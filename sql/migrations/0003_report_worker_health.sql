-- What keeps a worker from working, and what it has to do without. Each maps an activity to its cause.
ALTER TABLE queuety.workers
    ADD problems jsonb NOT NULL DEFAULT '{}',
    ADD limitations jsonb NOT NULL DEFAULT '{}';

-- No job that the worker holds, now or later, has a lower claim than this.
ALTER TABLE queuety.workers RENAME claim_floor TO oldest_claim;

-- The workers that found that their code can't understand the job, and so leave it to others.
ALTER TABLE queuety.jobs ADD declined_by bigint[];

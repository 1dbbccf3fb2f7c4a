-- The reservations whose jobs still wait.
CREATE VIEW queuety.live_reservations AS
SELECT * FROM queuety.reservations AS r
WHERE (SELECT status FROM queuety.jobs WHERE id = r.job_id) = 'pending';

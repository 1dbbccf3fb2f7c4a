CREATE OR REPLACE VIEW queuety.handler_stats AS
SELECT minute, handler AS name, completed, failed, total_seconds, longest_seconds, waited_seconds, peak_bytes
FROM queuety.handler_minutes;

COMMENT ON VIEW queuety.handler_stats IS 'One row for each handler and minute in which attempts ended, kept for 7 days. Workers report every few seconds, so one that is killed loses its last figures.';
COMMENT ON COLUMN queuety.handler_stats.minute IS 'The start of the minute in which they were reported.';
COMMENT ON COLUMN queuety.handler_stats.name IS 'The name of the handler.';
COMMENT ON COLUMN queuety.handler_stats.completed IS 'The attempts that succeeded.';
COMMENT ON COLUMN queuety.handler_stats.failed IS 'The attempts that failed.';
COMMENT ON COLUMN queuety.handler_stats.total_seconds IS 'How long those attempts ran, in all.';
COMMENT ON COLUMN queuety.handler_stats.longest_seconds IS 'The longest of them.';
COMMENT ON COLUMN queuety.handler_stats.waited_seconds IS 'How long they waited to start, in all.';
COMMENT ON COLUMN queuety.handler_stats.peak_bytes IS 'An estimate of the most memory that one of them took.';

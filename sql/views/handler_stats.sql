CREATE OR REPLACE VIEW queuety.handler_stats AS
SELECT minute, handler AS name, completed, failed, total_seconds, longest_seconds, waited_seconds, peak_bytes
FROM queuety.handler_minutes;

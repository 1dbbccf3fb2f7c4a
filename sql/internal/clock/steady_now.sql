-- The time on a clock that never steps: the database's, less all the steps that workers have found in it.
-- Rates keep their windows by it, so that a step leaves them as they are. Add `clock.stepped` to show one of its times.
CREATE FUNCTION queuety.steady_now() RETURNS timestamptz LANGUAGE sql AS $$
    SELECT queuety.now() - (SELECT stepped FROM queuety.clock)
$$;

-- How long ago a worker last found the clock steady. It includes any step forward that nobody has found yet, so
-- whatever deletes expired rows outside an exchange takes this off the time first.
CREATE FUNCTION queuety.unchecked_time() RETURNS interval LANGUAGE sql AS $$
    SELECT greatest(clock_timestamp() - checked_at, '0') FROM queuety.clock
$$;

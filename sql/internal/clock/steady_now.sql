-- The time on a clock that never steps: the database's, less all the steps that workers have found in it.
-- Rates keep their windows by it, so that a step leaves them as they are. Add `clock.stepped` to show one of its times.
CREATE FUNCTION queuety.steady_now() RETURNS timestamptz LANGUAGE sql AS $$
    SELECT queuety.now() - (SELECT stepped FROM queuety.clock)
$$;

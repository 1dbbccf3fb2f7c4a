-- Admits nothing in a scope for the next `seconds`. A longer pause that it already has stays.
CREATE FUNCTION queuety.pause_scope(paused text, seconds double precision)
RETURNS void LANGUAGE sql AS $$
    INSERT INTO queuety.limits AS l (scope, is_pattern, paused_until)
    VALUES (paused, false, queuety.now() + seconds * interval '1 second')
    ON CONFLICT (is_pattern, scope) DO UPDATE SET paused_until = greatest(l.paused_until, excluded.paused_until)
$$;

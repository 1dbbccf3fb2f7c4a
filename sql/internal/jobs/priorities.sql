CREATE FUNCTION queuety.priorities()
RETURNS text[] LANGUAGE sql IMMUTABLE AS $$ SELECT '[0:3]={urgent,high,normal,low}'::text[] $$;

CREATE FUNCTION queuety.priority_rank(name text)
RETURNS integer LANGUAGE sql IMMUTABLE AS $$ SELECT array_position(queuety.priorities(), name) $$;

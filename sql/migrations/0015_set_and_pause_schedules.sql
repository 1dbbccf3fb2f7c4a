-- A schedule that was set at run time has its call stored, so that any worker can fire it. A declared one has none:
-- it is fired by the workers whose app declares it.
ALTER TABLE queuety.schedules
    ADD call text,              -- as JSON, less the payload: see schedules/stored_call.py
    ADD payload text,
    ADD call_format smallint,   -- a worker leaves alone a format that is newer than its own
    ADD account text COLLATE "C",   -- with `tags`, a copy of what the call has, by which `erase` finds it
    ADD tags jsonb,
    ADD is_paused boolean NOT NULL DEFAULT false,
    ADD CONSTRAINT schedules_call_is_whole CHECK (num_nulls(call, payload, call_format) IN (0, 3));

CREATE INDEX schedules_due ON queuety.schedules (next_at) WHERE NOT is_paused;
CREATE INDEX schedules_buffered ON queuety.schedules (name) WHERE is_buffered;

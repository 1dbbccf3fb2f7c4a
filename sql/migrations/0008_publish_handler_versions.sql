-- What each version of a handler takes: Interface in jobs/interface.py. Several stand side by side in a deploy.
CREATE TABLE queuety.handler_versions (
    name text COLLATE "C" NOT NULL,
    digest text COLLATE "C" NOT NULL,
    interface jsonb NOT NULL,
    published_at timestamptz NOT NULL,  -- when an app that has it first opened
    seen_at timestamptz NOT NULL,       -- when an app that has it last opened, or a worker last said so
    PRIMARY KEY (name, digest)
);

-- The same for workers that have the same versions of the same handlers.
ALTER TABLE queuety.workers ADD handlers_digest text;

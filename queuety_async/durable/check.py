"""Before a deploy, replay the runs that are in flight against this code. Nothing is called or stored."""

from functools import partial

import msgspec

from queuety_async.durable.context import Origin
from queuety_async.durable.driver import Driver
from queuety_async.durable.function import Durable, handler_name
from queuety_async.durable.replay.ending import Raised
from queuety_async.durable.storage import BodyRequest, LoadedBody, load_bodies
from queuety_async.errors import QueuetyError
from queuety_async.jobs.handler import Registry
from queuety_async.store.database import Database
from queuety_async.values import codec
from queuety_async.values.text import described

PAGE = 50
FIND_UNFINISHED = """
SELECT r.id, d.name, d.version, coalesce(r.state, r.initial_state) AS arguments, r.tags::text, r.account
FROM queuety.runs AS r JOIN queuety.definitions AS d ON d.hash = r.definition
WHERE r.id > $1 AND r.finished_at IS NULL AND d.is_durable ORDER BY r.id LIMIT $2
"""


class ReplayDifference(msgspec.Struct, frozen=True):
    """A run that this code could not take further."""

    run_id: int
    name: str
    version: str | None
    why: str


async def check_replay(db: Database, registry: Registry) -> list[ReplayDifference]:
    differences, after = [], 0
    while runs := await db.fetch(FIND_UNFINISHED, after, PAGE):
        after = runs[-1]["id"]
        bodies = await load_bodies(db, [BodyRequest(run["id"]) for run in runs])
        for run, loaded in zip(runs, bodies, strict=True):
            function = registry.handlers.get(handler_name(run["name"], run["version"]))
            why: str | None = "This app has no such version of the function, so the run would wait for one."
            if isinstance(function, Durable):
                tags = codec.decode(run["tags"] or "null")
                origin = Origin(run["id"], 0, None, db.session.resources, run["account"], tags)
                why = None if loaded is None else _replay(function, run["arguments"], origin, loaded)
            if why is not None:
                differences.append(ReplayDifference(run["id"], run["name"], run["version"], why))
    return differences


def _replay(function: Durable[..., object], arguments: str, origin: Origin, loaded: LoadedBody) -> str | None:
    progress, now = loaded.progress.body, loaded.news.now
    if progress is None:
        return None
    try:
        driver = Driver(partial(function.new_body, arguments, origin), progress, now, has_twin=False)
    except QueuetyError as error:
        return str(error)
    driver.replay(loaded.facts, progress, now)
    ending = driver.body.ending
    driver.unload()
    if driver.difference is None and isinstance(ending, Raised):
        return f"The body would fail: {described(ending.error)}"
    return driver.difference

"""Before a deploy, replay the runs that are in flight against this code. Nothing is called or stored."""

from functools import partial
from typing import NamedTuple

import msgspec

from queuety_async.durable.context import Origin
from queuety_async.durable.driver import Driver
from queuety_async.durable.function import Durable, handler_name
from queuety_async.durable.replay.ending import Raised
from queuety_async.durable.replay.record import Result
from queuety_async.durable.storage import BodyRequest, LoadedBody, load_bodies
from queuety_async.errors import QueuetyError
from queuety_async.jobs.handler import Registry
from queuety_async.store.database import Database
from queuety_async.values import codec
from queuety_async.values.text import described

PAGE = 50
NO_VERSION = "This app has no such version of the function, so the run would wait for one."
FIND_RUNS = """
SELECT r.id, d.name, d.version, coalesce(r.state, r.initial_state) AS arguments, r.tags::text, r.account
FROM queuety.runs AS r JOIN queuety.definitions AS d ON d.hash = r.definition
WHERE r.id > $1 AND (r.finished_at IS NULL OR r.status = 'failed') AND d.is_durable ORDER BY r.id LIMIT $2
"""


class ReplayDifference(msgspec.Struct, frozen=True):
    """A run that this code could not take further, or would treat otherwise than the code before."""

    run_id: int
    name: str
    version: str | None
    why: str
    is_warning: bool = False
    """True if the run has failed and only a retry would meet this, or if the run can go on all the same."""


class _Finding(NamedTuple):
    why: str
    is_warning: bool = False


async def check_replay(db: Database, registry: Registry) -> list[ReplayDifference]:
    differences, after = [], 0
    while runs := await db.fetch(FIND_RUNS, after, PAGE):
        after = runs[-1]["id"]
        bodies = await load_bodies(db, [BodyRequest(run["id"]) for run in runs])
        for run, loaded in zip(runs, bodies, strict=True):
            if loaded is None or loaded.progress.has_undone:
                continue
            function = registry.handlers.get(handler_name(run["name"], run["version"]))
            found: _Finding | None = _Finding(NO_VERSION)
            if isinstance(function, Durable):
                tags = codec.decode(run["tags"] or "null")
                origin = Origin(run["id"], 0, None, db.session.resources, run["account"], tags)
                found = _replay(function, run["arguments"], origin, loaded)
            if found is not None:
                if loaded.progress.outcome == "failed":
                    found = _Finding(f"It has failed, and a retry would not get on. {found.why}", True)
                differences.append(ReplayDifference(run["id"], run["name"], run["version"], *found))
    return differences


def _replay(
    function: Durable[..., object], arguments: str, origin: Origin, loaded: LoadedBody
) -> _Finding | None:
    progress, now, has_failed = loaded.progress.body, loaded.news.now, loaded.progress.outcome == "failed"
    if progress is None:
        return None
    try:
        driver = Driver(partial(function.new_body, arguments, origin), progress, now, has_twin=False)
    except QueuetyError as error:
        return _Finding(str(error))
    driver.replay(loaded.facts, progress, now)
    ending = driver.body.ending
    before, after = set(progress.signals or ()), set(driver.awaited_signals)
    recorded = (fact.call for fact in loaded.facts if isinstance(fact, Result))
    skipped = next(
        (call for call in recorded if call.kind == "step" and not driver.body.has_made(call)), None
    )
    driver.unload()
    if driver.difference is not None:
        return _Finding(driver.difference)
    if isinstance(ending, Raised) and not has_failed:
        return _Finding(f"The body would fail: {described(ending.error)}")
    if before - after and after - before:
        old, new = min(before - after), min(after - before)
        return _Finding(f"It waits for the signal {old!r}, but this code would wait for {new!r}.", True)
    if skipped is not None:
        why = f"This code skips {skipped}, which is recorded. If that was renamed, it would be made again."
        return _Finding(why, True)
    return None

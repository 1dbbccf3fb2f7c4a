"""Before a deploy, replay the runs that are in flight against this code. Nothing is called or stored."""

from functools import partial
from typing import NamedTuple

import msgspec

from queuety_async.durable.context import Origin
from queuety_async.durable.driver import Driver
from queuety_async.durable.function import Durable, handler_name
from queuety_async.durable.replay.changes import LONGEST_ARGUMENTS, Difference
from queuety_async.durable.replay.ending import Raised
from queuety_async.durable.replay.record import CallId, Result, Started
from queuety_async.durable.storage import BodyRequest, LoadedBody, load_bodies
from queuety_async.errors import QueuetyError
from queuety_async.jobs.handler import Registry
from queuety_async.store.database import Database
from queuety_async.values import codec
from queuety_async.values.text import described, storable

PAGE = 50
DESCRIBE_MISSING = "SELECT queuety.describe_missing_version($1, $2, 'this app has', $3)"
# A record has only a hash of a call's arguments, but its job or its child has them. A job's epoch is the
# number of its call.
JOB_ARGUMENTS = """
SELECT payload::text FROM queuety.jobs WHERE run_id = $1 AND epoch = $2 AND handler = $3
UNION ALL SELECT payload::text FROM queuety.finished_jobs WHERE run_id = $1 AND epoch = $2 AND handler = $3
"""
CHILD_ARGUMENTS = "SELECT initial_state::text FROM queuety.runs WHERE id = $1"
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
    arguments: str | None = None
    """If a call's arguments differ, the new ones as JSON, with the middle cut out if they are long."""
    recorded_arguments: str | None = None
    """The same of the recorded call, if that was of a job or a child of this run which is still stored."""


class _Finding(NamedTuple):
    why: str
    is_warning: bool = False
    difference: Difference | None = None


async def check_replay(db: Database, registry: Registry) -> list[ReplayDifference]:
    differences, after = [], 0
    missing: dict[tuple[str, str | None], _Finding] = {}
    while runs := await db.fetch(FIND_RUNS, after, PAGE):
        after = runs[-1]["id"]
        bodies = await load_bodies(db, [BodyRequest(run["id"]) for run in runs])
        for run, loaded in zip(runs, bodies, strict=True):
            if loaded is None or loaded.progress.has_undone:
                continue
            key = run["name"], run["version"]
            function = registry.handlers.get(handler_name(*key))
            if isinstance(function, Durable):
                tags = codec.decode(run["tags"] or "null")
                origin = Origin(run["id"], 0, None, db.session.resources, run["account"], tags)
                found = _replay(function, run["arguments"], origin, loaded)
            else:
                found = missing[key] = missing.get(key) or await _missing_version(db, registry, *key)
            if found is None:
                continue
            why, is_warning, difference = found
            if loaded.progress.outcome == "failed":
                why, is_warning = f"It has failed, and a retry would not get on. {why}", True
            new = old = None
            if difference is not None and (new := difference.arguments) is not None:
                old = await _recorded_arguments(db, run["id"], loaded, difference.recorded)
            differences.append(ReplayDifference(run["id"], *key, why, is_warning, new, old))
    return differences


async def _missing_version(db: Database, registry: Registry, name: str, version: str | None) -> _Finding:
    functions = (each for each in registry.handlers.values() if isinstance(each, Durable))
    versions = [each.version for each in functions if each.run_name == name]
    [(why,)] = await db.fetch(DESCRIBE_MISSING, name, version, versions)
    return _Finding(why)


async def _recorded_arguments(db: Database, run_id: int, loaded: LoadedBody, call: CallId) -> str | None:
    starts = (fact for fact in reversed(loaded.facts) if isinstance(fact, Started) and fact.call == call)
    if (started := next(starts, None)) is None:
        return None
    if started.child_id is not None:
        rows = await db.fetch(CHILD_ARGUMENTS, started.child_id)
    else:
        rows = await db.fetch(JOB_ARGUMENTS, run_id, started.number, call.name)
    return storable(rows[0][0], LONGEST_ARGUMENTS) if rows else None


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
    if (difference := driver.difference) is not None:
        return _Finding(f"{difference.what} {difference.advice}", difference=difference)
    if isinstance(ending, Raised) and not has_failed:
        return _Finding(f"The body would fail: {described(ending.error)}")
    if before - after and after - before:
        old, new = min(before - after), min(after - before)
        return _Finding(f"It waits for the signal {old!r}, but this code would wait for {new!r}.", True)
    if skipped is not None:
        why = f"This code skips {skipped}, which is recorded. If that was renamed, it would be made again."
        return _Finding(why, True)
    return None

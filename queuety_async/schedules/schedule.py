"""Declare, store and fire schedules."""

import builtins
import logging
from datetime import datetime
from typing import Any, Literal, TypeAlias

import msgspec

from queuety_async.errors import BudgetExceeded, InvalidDefinition, NotFound
from queuety_async.jobs.dispatch import JobCall, dispatch_jobs
from queuety_async.jobs.handler import Registry
from queuety_async.recording import recorded_in_bodies
from queuety_async.schedules.timing import Timing
from queuety_async.store.address import Connection
from queuety_async.store.connections import SchemaConnection
from queuety_async.store.database import Session
from queuety_async.values import codec
from queuety_async.values.text import checked_name
from queuety_async.workflows.storage.dispatch import RunCall, dispatch_runs

log = logging.getLogger("queuety")

Overlap: TypeAlias = Literal["allow", "skip", "buffer"]

# A new timing starts afresh. The same one keeps its next tick, so that a restart misses none.
PUBLISH = """
INSERT INTO queuety.schedules AS s (name, timing, target, overlap, next_at)
VALUES ($1, $2::text::jsonb, $3, $4, $5)
ON CONFLICT (name) DO UPDATE SET
    timing = excluded.timing, target = excluded.target, overlap = excluded.overlap,
    next_at = CASE WHEN s.timing = excluded.timing THEN s.next_at ELSE excluded.next_at END
WHERE (s.timing, s.target, s.overlap) IS DISTINCT FROM (excluded.timing, excluded.target, excluded.overlap)
"""
LOCK = """
SELECT timing::text, overlap, next_at, is_buffered, last_job_id, last_run_id
FROM queuety.schedules WHERE name = $1 FOR UPDATE SKIP LOCKED
"""
LOOK = "SELECT queuety.now(), queuety.is_unfinished($1, $2)"
ADVANCE = "UPDATE queuety.schedules SET next_at = $2, is_buffered = $3 WHERE name = $1"
FIRED = (
    "UPDATE queuety.schedules SET last_at = queuety.now(), last_job_id = $2, last_run_id = $3 WHERE name = $1"
)
LIST = """
SELECT name, target, (timing ->> 'every')::double precision AS every, timing ->> 'cron' AS cron,
    coalesce(timing ->> 'timezone', 'UTC') AS timezone, overlap, next_at, last_at, last_job_id, last_run_id
FROM queuety.schedules ORDER BY name
"""


class Schedule(msgspec.Struct, frozen=True):
    name: str
    call: "JobCall[Any] | RunCall"
    timing: Timing
    overlap: Overlap


class ScheduleStatus(msgspec.Struct, frozen=True):
    name: str
    target: str
    every: float | None
    cron: str | None
    timezone: str
    overlap: Overlap
    next_at: datetime
    last_at: datetime | None
    last_job_id: int | None
    last_run_id: int | None


@recorded_in_bodies
class Schedules:
    """`app.schedules`. A stored schedule fires only while some worker's app declares it."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self.declared: dict[str, Schedule] = {}

    async def list(self) -> builtins.list[ScheduleStatus]:
        return [ScheduleStatus(**row) for row in await self._registry.db.fetch(LIST)]

    async def remove(self, name: str) -> None:
        """Remove a stored schedule. Opening an app that declares it brings it back."""
        name = checked_name(name, "a schedule's name")
        if not await self._registry.db.fetch(
            "DELETE FROM queuety.schedules WHERE name = $1 RETURNING name", name
        ):
            raise NotFound(f"There is no schedule named {name!r}.")

    def declare(self, schedule: Schedule) -> None:
        name, call = schedule.name, schedule.call
        if name in self.declared:
            raise InvalidDefinition(f"Two schedules are named {name!r}. Rename one.")
        if not isinstance(call, JobCall | RunCall) or call.connection is not None:
            raise InvalidDefinition(
                f"The schedule {name!r} takes what .bind(...) returns, with no connection."
            )
        if isinstance(call, RunCall) and call.key is not None:
            raise InvalidDefinition(
                f"The schedule {name!r} would run only once, since its run has an idempotency key."
            )
        self.declared[name] = schedule

    async def publish(self, session: Session) -> None:
        published = session.part(_published)
        for name in self.declared.keys() - published:
            schedule = self.declared[name]
            call = schedule.call
            target = call.spec.handler if isinstance(call, JobCall) else call.bundle.definition.name
            [(now,)] = await session.dedicated.fetch("SELECT queuety.now()")
            await session.dedicated.fetch(
                PUBLISH,
                name,
                codec.dump(schedule.timing),
                target,
                schedule.overlap,
                schedule.timing.next_after(now),
            )
            published.add(name)

    async def fire(self, link: SchemaConnection, name: str) -> None:
        """Fire a schedule that is due. The transaction's lock on its row lets only one worker do so."""
        for timing, overlap, next_at, is_buffered, *last in await link.fetch(LOCK, name):
            [(now, is_busy)] = await link.fetch(LOOK, *last)
            is_wanted = is_buffered or next_at <= now
            if next_at <= now:
                next_at = msgspec.json.decode(timing, type=Timing).next_after(now, next_at)
            is_held = is_busy and overlap != "allow"
            await link.fetch(ADVANCE, name, next_at, is_wanted and is_held and overlap == "buffer")
            if is_wanted and not is_held:
                try:
                    await link.fetch(
                        FIRED, name, *await self._dispatch(self.declared[name].call, link.connection)
                    )
                except (BudgetExceeded, NotFound) as error:
                    log.error("The schedule %r missed a tick: %s", name, error)

    async def _dispatch(
        self, call: "JobCall[Any] | RunCall", connection: Connection
    ) -> tuple[int | None, int | None]:
        if isinstance(call, JobCall):
            return (await dispatch_jobs(self._registry, [call], connection))[0].id, None
        return None, (await dispatch_runs(self._registry, [call], connection))[0].id


def _published(_: Session) -> set[str]:
    return set()

"""Declare, set, pause and list schedules."""

import builtins
from datetime import datetime
from typing import Any, Literal, TypeAlias, get_args

import msgspec

from queuety_async.declarations.declarations import Kind
from queuety_async.errors import InvalidDefinition, NotFound
from queuety_async.jobs.dispatch import JobCall
from queuety_async.jobs.handler import Registry
from queuety_async.jobs.options import one_of
from queuety_async.recording import recorded_in_bodies
from queuety_async.schedules.stored_call import Call, columns_of, target_of
from queuety_async.schedules.timing import Timing, checked_timing
from queuety_async.spend.owner import current_owner
from queuety_async.store.connections import SchemaConnection
from queuety_async.store.database import AnyConnection, Session
from queuety_async.values import codec
from queuety_async.values.text import checked_name
from queuety_async.values.units import Duration, whole
from queuety_async.workflows.storage.dispatch import RunCall

Overlap: TypeAlias = Literal["allow", "skip", "buffer"]

NOW = "SELECT queuety.now()"
# A new timing starts afresh. The same one keeps its next tick, so that a restart misses none. A schedule that
# is only declared never replaces one that was set.
STORE = """
WITH stored AS (
    INSERT INTO queuety.schedules AS s (
        name, timing, target, overlap, next_at, call, payload, call_format, account, tags)
    SELECT name, timing, target, overlap, next_at, call, $2, call_format, account, tags
    FROM jsonb_populate_recordset(NULL::queuety.schedules, $1::text::jsonb) AS given
    -- What is there already is left out first, since even an update that changes nothing waits for the row.
    WHERE call IS NOT NULL OR NOT EXISTS (
        SELECT FROM queuety.schedules WHERE name = given.name
            AND (timing, target, overlap) = (given.timing, given.target, given.overlap))
    ORDER BY name
    ON CONFLICT (name) DO UPDATE SET
        timing = excluded.timing, target = excluded.target, overlap = excluded.overlap,
        call = excluded.call, payload = excluded.payload, call_format = excluded.call_format,
        account = excluded.account, tags = excluded.tags,
        next_at = CASE WHEN s.timing = excluded.timing THEN s.next_at ELSE excluded.next_at END,
        is_buffered = s.is_buffered AND excluded.overlap = 'buffer'
    WHERE excluded.call IS NOT NULL OR s.call IS NULL
    RETURNING next_at
)
SELECT queuety.notify_due(date_part('epoch', min(next_at) - queuety.now())) FROM stored HAVING count(*) > 0
"""
PAUSE = "UPDATE queuety.schedules SET is_paused = true, is_buffered = false WHERE name = $1 RETURNING name"
LOCK = (
    "SELECT timing::text, next_at, is_paused, queuety.now() FROM queuety.schedules WHERE name = $1 FOR UPDATE"
)
RESUME = """
UPDATE queuety.schedules SET is_paused = false, next_at = $2 WHERE name = $1
RETURNING queuety.notify_due(date_part('epoch', next_at - queuety.now()))
"""
REMOVE = "DELETE FROM queuety.schedules WHERE name = $1 RETURNING name"
STATUSES = """
SELECT name, target, (timing ->> 'every')::double precision AS every, timing ->> 'cron' AS cron,
    coalesce(timing ->> 'timezone', 'UTC') AS timezone, overlap, next_at, last_at, last_job_id, last_run_id,
    is_paused, call IS NULL AS is_declared
FROM queuety.schedules
"""
STATUS = STATUSES + "WHERE name = $1"
LIST = STATUSES + "WHERE name >= $1 AND starts_with(name, $1) AND name > $2 ORDER BY name LIMIT $3"


class Schedule(msgspec.Struct, frozen=True):
    """When a schedule fires, and what it starts. Its arguments are no part of this."""

    timing: Timing
    target: str
    overlap: Overlap

    def row(self, name: str, now: datetime) -> dict[str, Any]:
        return msgspec.structs.asdict(self) | {"name": name, "next_at": self.timing.next_after(now)}


class ScheduleStatus(msgspec.Struct, frozen=True):
    """A stored schedule. `target` is the name of what it dispatches."""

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
    is_paused: bool
    is_declared: bool
    """It comes from `app.schedule()`, and so fires only while some worker's app declares it."""


def checked_schedule(
    name: str, call: Call, every: Duration | None, cron: str | None, timezone: str, overlap: Overlap
) -> Schedule:
    timing = checked_timing(_checked_name(name), every, cron, timezone)
    overlap = one_of(overlap, f"overlap of {name!r}", get_args(Overlap))
    if not isinstance(call, JobCall | RunCall) or call.connection is not None:
        raise InvalidDefinition(f"The schedule {name!r} takes what .bind(...) returns, with no connection.")
    if isinstance(call, RunCall) and call.key is not None:
        raise InvalidDefinition(
            f"The schedule {name!r} would run only once, since its run has an idempotency key."
        )
    return Schedule(timing, target_of(call), overlap)


async def _write_declared(_: Session, connection: SchemaConnection, values: dict[str, Any]) -> None:
    [(now,)] = await connection.fetch(NOW)
    rows = [msgspec.convert(value, Schedule).row(name, now) for name, value in values.items()]
    await connection.fetch(STORE, codec.dump(rows), None)


SCHEDULE = Kind("schedule", _write_declared)


@recorded_in_bodies
class Schedules:
    """`app.schedules`: set, pause and list schedules at run time."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self.declared: dict[str, Call] = {}

    def declare(self, name: str, call: Call, schedule: Schedule) -> None:
        if name in self.declared:
            raise InvalidDefinition(f"Two schedules are named {name!r}. Rename one.")
        self.declared[name] = call
        self._registry.declarations.add(SCHEDULE, name, lambda: schedule)

    async def set(
        self,
        name: str,
        call: Call,
        *,
        every: Duration | None = None,
        cron: str | None = None,
        timezone: str = "UTC",
        overlap: Overlap = "allow",
        connection: AnyConnection = None,
    ) -> None:
        """Store a schedule that any worker fires, in place of any of that name. A paused one stays paused."""
        schedule = checked_schedule(name, call, every, cron, timezone, overlap)
        stored = columns_of(call, current_owner(self._registry.db))
        async with self._registry.db.session.borrow(connection) as borrowed:
            [(now,)] = await borrowed.fetch(NOW)
            await borrowed.fetch(STORE, codec.dump([schedule.row(name, now) | stored]), call.payload)

    async def status(self, name: str) -> ScheduleStatus:
        """Read its timing, and its last and next tick."""
        return ScheduleStatus(**await self._fetch_one(STATUS, name))

    async def list(
        self, *, prefix: str | None = None, after: str | None = None, limit: int | None = None
    ) -> builtins.list[ScheduleStatus]:
        """In the order of their names. For the next page, pass the last one's name as `after`."""
        rows = await (await self._session()).fetch(
            LIST,
            checked_name(prefix, "prefix") if prefix else "",
            checked_name(after, "after") if after else "",
            None if limit is None else whole(limit, "limit"),
        )
        return [ScheduleStatus(**row) for row in rows]

    async def pause(self, name: str) -> None:
        """Fire no tick until `resume`. What it has dispatched goes on."""
        await self._fetch_one(PAUSE, name)

    async def resume(self, name: str) -> None:
        """Fire again from the next tick on. The ticks that passed during the pause are dropped."""
        async with (await self._session()).borrow() as connection, connection.transaction():
            timing, next_at, is_paused, now = _found(await connection.fetch(LOCK, _checked_name(name)), name)
            if is_paused:
                if next_at <= now:
                    next_at = msgspec.json.decode(timing, type=Timing).next_after(now, next_at)
                await connection.fetch(RESUME, name, next_at)

    async def remove(self, name: str) -> None:
        """Remove a stored schedule. Opening an app that declares it brings it back."""
        await self._fetch_one(REMOVE, name)

    async def _session(self) -> Session:
        """The open session, once it has stored any schedule that was declared after the app opened."""
        session = self._registry.db.session
        await self._registry.declarations.publish(session)
        return session

    async def _fetch_one(self, sql: str, name: str) -> Any:
        return _found(await (await self._session()).fetch(sql, _checked_name(name)), name)


def _checked_name(name: str) -> str:
    return checked_name(name, "a schedule's name")


def _found(rows: list[Any], name: str) -> Any:
    if not rows:
        raise NotFound(f"There is no schedule named {name!r}.")
    return rows[0]

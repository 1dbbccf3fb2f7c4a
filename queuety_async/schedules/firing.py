"""Fire the schedules that are due, a batch at a time."""

import logging
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from datetime import datetime

import msgspec

from queuety_async.errors import BudgetExceeded, NotFound, QueuetyError
from queuety_async.jobs.dispatch import JobCall, dispatch_jobs
from queuety_async.jobs.handler import Registry
from queuety_async.schedules.stored_call import Call, read_call
from queuety_async.schedules.timing import Timing
from queuety_async.store.connections import SchemaConnection, is_outage
from queuety_async.store.paging import PAGE_BYTES
from queuety_async.values import codec
from queuety_async.values.text import described
from queuety_async.workflows.storage.dispatch import RunCall, dispatch_runs

log = logging.getLogger("queuety")

SCHEDULES_AT_ONCE = 200

# A job with `unique` can wait for a user's open transaction, and the other schedules must not wait with it.
WAIT_BRIEFLY = "SET LOCAL lock_timeout = '1s'"
WAIT_AS_USUAL = "SET LOCAL lock_timeout TO DEFAULT"
LOCK_DUE = "SELECT * FROM queuety.lock_due_schedules($1, $2, $3, $4, $5)"
STORE_TICKS = "SELECT queuety.store_ticks($1::text::jsonb)"


class DueSchedule(msgspec.Struct):
    """`queuety.due_schedule`."""

    name: str
    timing: str
    overlap: str
    next_at: datetime
    is_buffered: bool
    is_busy: bool
    call: str | None
    payload: str | None


class Tick(msgspec.Struct):
    """`queuety.tick`. It has an id if the schedule has dispatched something."""

    name: str
    next_at: datetime
    is_buffered: bool
    job_id: int | None = None
    run_id: int | None = None


class Firing:
    """One pass over what is due. A lock on a schedule's row lets only one worker fire each tick."""

    def __init__(self, registry: Registry, declared: Mapping[str, Call]) -> None:
        self._registry = registry
        self._declared = declared
        self._failures: dict[str, str] = {}
        """The cause for each schedule that could not fire. It stays due, and the next pass tries it again."""

    async def run(self, borrow: Callable[[], AbstractAsyncContextManager[SchemaConnection]]) -> None:
        """Raises for a schedule that failed only when all the others have fired."""
        began: datetime | None = None
        while True:
            async with borrow() as connection, connection.transaction():
                now = (await connection.fetch("SELECT queuety.now()"))[0][0]
                began = began or now
                rows = await connection.fetch(
                    LOCK_DUE, list(self._declared), list(self._failures), began, SCHEDULES_AT_ONCE, PAGE_BYTES
                )
                if not rows:
                    break
                await self._fire(connection, [DueSchedule(**row) for row in rows], now)
        for name, cause in self._failures.items():
            raise QueuetyError(f"the schedule {name!r}: {cause}")

    async def _fire(self, connection: SchemaConnection, schedules: list[DueSchedule], now: datetime) -> None:
        ticks: list[Tick] = []
        firing: list[tuple[Tick, Call]] = []
        for schedule in schedules:
            try:
                tick = _tick(schedule, now)
                if not schedule.is_busy:
                    firing.append((tick, self._call_of(schedule)))
                ticks.append(tick)
            except Exception as error:
                self._failures[schedule.name] = described(error)
        await connection.fetch(WAIT_BRIEFLY)
        await self._dispatch_or_split(connection, firing)
        await connection.fetch(WAIT_AS_USUAL)
        await connection.fetch(
            STORE_TICKS, codec.dump([each for each in ticks if each.name not in self._failures])
        )

    def _call_of(self, schedule: DueSchedule) -> Call:
        if schedule.call is None or schedule.payload is None:
            return self._declared[schedule.name]
        return read_call(schedule.call, schedule.payload)

    async def _dispatch_or_split(self, connection: SchemaConnection, firing: list[tuple[Tick, Call]]) -> None:
        """If they fail together, each is tried alone, so that only the one at fault misses out."""
        try:
            await self._dispatch(connection, firing)
        except Exception as error:
            if is_outage(error):
                raise
            if len(firing) > 1:
                for one in firing:
                    await self._dispatch_or_split(connection, [one])
            elif isinstance(error, BudgetExceeded | NotFound):
                log.error("The schedule %r missed a tick: %s", firing[0][0].name, error)
            else:
                self._failures[firing[0][0].name] = described(error)

    async def _dispatch(self, connection: SchemaConnection, firing: list[tuple[Tick, Call]]) -> None:
        if not firing:
            return
        jobs = [(tick, call) for tick, call in firing if isinstance(call, JobCall)]
        runs = [(tick, call) for tick, call in firing if isinstance(call, RunCall)]
        async with connection.transaction():
            handles = await dispatch_jobs(self._registry, [call for _, call in jobs], connection.connection)
            created = await dispatch_runs(self._registry, [call for _, call in runs], connection.connection)
        for (tick, _), handle in zip(jobs, handles, strict=True):
            tick.job_id = handle.id
        for (tick, _), run in zip(runs, created, strict=True):
            tick.run_id = run.id


def _tick(schedule: DueSchedule, now: datetime) -> Tick:
    next_at = schedule.next_at
    if next_at <= now:
        next_at = msgspec.json.decode(schedule.timing, type=Timing).next_after(now, next_at)
    return Tick(schedule.name, next_at, is_buffered=schedule.is_busy and schedule.overlap == "buffer")

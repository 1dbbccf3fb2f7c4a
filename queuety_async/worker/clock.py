"""Notice steps of the database's clock, by comparing it with this process's monotonic clock.

Every exchange says what time the worker expects it to be. If the database disagrees, it does nothing that
depends on the time, and the worker calls `check`. The SQL side is in `sql/internal/clock/`.
"""

import logging
import math
import time
from datetime import datetime, timedelta
from typing import NamedTuple

import anyio
import msgspec

from queuety_async.schedules.timing import Timing
from queuety_async.store.connections import DedicatedConnection
from queuety_async.store.listener import POLL
from queuety_async.values import codec

log = logging.getLogger("queuety")

READ = "SELECT * FROM queuety.read_clock($1)"
ALLOW_FOR_STEP = "SELECT queuety.allow_for_step($1, $2, $3, $4::text::jsonb, $5)"
NOTE_CALENDAR_LEAD = "UPDATE queuety.clock SET calendar_lead = $1"
READ_CRONS = "SELECT name, timing::text, next_at FROM queuety.schedules WHERE timing ? 'cron'"
TOLERANCE = 0.1
"""A smaller step is taken for drift."""
DRIFT = 0.0002
"""How fast two sound clocks may part, in seconds a second."""
SMALLEST_STEP_FOR_TIMERS = 1.0
CALENDAR_TOLERANCE = 5.0
"""How far the calendar clocks of two sound machines may differ, in seconds."""
SLACK_HALF_LIFE = 5.0
LONGEST_SILENCE = 1.5 * POLL
"""A live worker checks the clock at least this often."""


class ExpectedTime(NamedTuple):
    """`queuety.expected_time`."""

    earliest: float
    latest: float


class ClockReading(msgspec.Struct):
    """What `queuety.read_clock` returns."""

    seconds: float
    checked_at: float | None
    stepped: timedelta
    has_other_workers: bool
    calendar_lead: float | None

    @property
    def silence(self) -> float:
        """The seconds since any worker checked the clock."""
        return 0.0 if self.checked_at is None else self.seconds - self.checked_at

    @property
    def is_overdue(self) -> bool:
        """Whether there are other workers, which should have checked the clock by now."""
        return self.has_other_workers and self.silence > LONGEST_SILENCE

    def gain(self, calendar_lead: float) -> float:
        """How much the database's clock has gained on the workers' calendars, if it now leads by this."""
        return 0.0 if self.calendar_lead is None else calendar_lead - self.calendar_lead

    def unwatched_step(self, calendar_lead: float) -> float:
        """The seconds that the clock has stepped while no worker was there to see it, or 0."""
        if (forward := min(self.gain(calendar_lead), self.silence)) > CALENDAR_TOLERANCE:
            return forward
        return self.silence if self.silence < -TOLERANCE else 0


class Lead(NamedTuple):
    """Bounds on how far the database's clock is ahead of the monotonic one, as one reading shows them."""

    least: float
    most: float


class Clock:
    def __init__(self, connection: DedicatedConnection) -> None:
        self.needs_check = True
        self._connection = connection
        self._lead: Lead | None = None
        self._seen_at = 0.0
        self._own_lead = time.time() - time.monotonic()
        """How far this machine's own calendar clock was then ahead of the monotonic one."""
        self._slack = TOLERANCE
        """How long an exchange may take, from being sent to its end, before the time counts as unexpected."""

    def expected(self, now: float) -> ExpectedTime:
        lead = self._lead_at(now)
        return ExpectedTime(now + lead.least - TOLERANCE, now + lead.most + self._slack)

    def observe(self, seconds: float, sent_at: float, received_at: float) -> None:
        """Take in the database's time, as it was at some moment during a round trip."""
        seen = Lead(seconds - received_at, seconds - sent_at)
        if self._find_step(seen, received_at):
            self.needs_check = True
        else:
            self._slack = max(
                TOLERANCE, self._slack * 0.5 ** ((received_at - self._seen_at) / SLACK_HALF_LIFE)
            )
            self._narrow(seen, received_at)

    def doubt(self, exchange_took: float) -> None:
        """The time was not as expected. Perhaps the exchange was only slow, so the next one gets longer."""
        self.needs_check, self._slack = True, max(self._slack, 2 * exchange_took)

    async def check(self, worker_id: int | None) -> None:
        """Find out whether the clock has stepped, and have the database allow for it if so."""
        began = time.monotonic()
        while True:
            sent_at = time.monotonic()
            [row] = await self._connection.fetch(READ, worker_id)
            reading, now = ClockReading(*row), time.monotonic()
            seen = Lead(reading.seconds - now, reading.seconds - sent_at)
            calendar_lead = reading.seconds - time.time()
            if self._lead is not None:
                step = self._step_since_own_reading(seen, now, reading)
            elif reading.is_overdue and now - began < LONGEST_SILENCE:
                # A new worker can't tell a step forward from an idle time. Older ones can, if they are alive.
                await anyio.sleep(0.05)
                continue
            else:
                step = reading.unwatched_step(calendar_lead)
            if not step:
                break
            await self._allow_for(step, reading)
            self._slack = TOLERANCE
        if reading.calendar_lead is None or abs(reading.gain(calendar_lead)) > CALENDAR_TOLERANCE / 2:
            await self._connection.fetch(NOTE_CALENDAR_LEAD, calendar_lead)
        self._narrow(seen, now)
        self.needs_check = False

    def _step_since_own_reading(self, seen: Lead, now: float, reading: ClockReading) -> float:
        step = self._find_step(seen, now)
        if step > 0 and reading.silence < step - TOLERANCE:
            # Another worker has seen that time pass, so this machine was suspended.
            self._lead = None
            return 0
        return step

    def _lead_at(self, now: float) -> Lead:
        if self._lead is None:
            return Lead(-math.inf, math.inf)
        drift = (now - self._seen_at) * DRIFT
        return Lead(self._lead.least - drift, self._lead.most + drift)

    def _find_step(self, seen: Lead, now: float) -> float:
        """The seconds that the clock has surely stepped, or 0. It errs forward, so nothing comes early."""
        known = self._lead_at(now)
        if seen.least > known.most + TOLERANCE or seen.most < known.least - TOLERANCE:
            return seen.most - known.least
        return 0

    def _narrow(self, seen: Lead, now: float) -> None:
        known = self._lead_at(now)
        least, most = max(known.least, seen.least), min(known.most, seen.most)
        self._lead = Lead(least, most) if least <= most else seen
        self._seen_at, self._own_lead = now, time.time() - time.monotonic()

    async def _allow_for(self, step: float, reading: ClockReading) -> None:
        # If this machine's calendar jumped forward too, it may have been suspended, and the time has really
        # passed. Timers then fire by the calendar. Rates and leases take the safe view, that none has.
        has_time_passed = step > 0 and time.time() - time.monotonic() - self._own_lead > step / 2
        moves_timers = abs(step) >= SMALLEST_STEP_FOR_TIMERS and not has_time_passed
        ticks: dict[str, datetime] = {}
        if moves_timers and step < 0:
            for name, stored, next_at in await self._connection.fetch(READ_CRONS):
                timing = msgspec.json.decode(stored, type=Timing)
                ticks[name] = timing.after_step_back(next_at, timedelta(seconds=-step))
        [(is_first,)] = await self._connection.fetch(
            ALLOW_FOR_STEP,
            timedelta(seconds=step),
            reading.stepped,
            moves_timers,
            codec.dump(ticks),
            reading.seconds,
        )
        if is_first:
            direction = "forward" if step > 0 else "back"
            log.warning(
                "The database's clock stepped %s by %.1f seconds, which is allowed for.", direction, abs(step)
            )

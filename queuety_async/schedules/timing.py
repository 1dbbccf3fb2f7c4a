"""When a schedule ticks."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import msgspec
from cronsim import CronSim, CronSimError

from queuety_async.errors import InvalidDefinition
from queuety_async.values.time_zones import checked_zone
from queuety_async.values.units import Duration, seconds


class Timing(msgspec.Struct, frozen=True, omit_defaults=True):
    every: float | None = None
    cron: str | None = None
    timezone: str = "UTC"

    def next_after(self, now: datetime, last_tick: datetime | None = None) -> datetime:
        """The first tick after `now`, so that missed ones collapse. An interval keeps its phase."""
        if self.every is not None:
            step, start = timedelta(seconds=self.every), last_tick or now
            return start + step * ((now - start) // step + 1)
        # In the hour that comes twice, a tick of the first pass can follow a moment of the second.
        ticks = (
            tick.astimezone(UTC) for tick in CronSim(self.cron or "", now.astimezone(ZoneInfo(self.timezone)))
        )
        return next(tick for tick in ticks if tick > now)

    def after_step_back(self, next_at: datetime, step: timedelta) -> datetime:
        """The next tick of a cron that was due at `next_at`, now that the clock has stepped back.

        One that ticks all through the hour or the day goes on by the new clock, but never ticks sooner
        than it would have. One for fixed times of the day has had its ticks, and doesn't repeat them.
        """
        minutes, hours, *_ = (self.cron or "").split()
        if "*" not in minutes + hours and step < timedelta(days=1):
            return next_at
        # The length of a step is known only roughly, so one of a whole hour must not just miss a tick.
        return min(next_at, self.next_after(next_at - step - timedelta(seconds=0.5)))


def checked_timing(name: str, every: Duration | None, cron: str | None, timezone: str) -> Timing:
    if (every is None) == (cron is None):
        raise InvalidDefinition(f"The schedule {name!r} needs either every= or cron=.")
    zone = checked_zone(timezone, f"The schedule {name!r}")
    if every is not None:
        return Timing(every=max(seconds(every, f"every of the schedule {name!r}"), 0.001))
    fields = str(cron).upper().split()
    timing = Timing(cron=" ".join(fields), timezone=zone)
    try:
        if len(fields) != 5:
            raise CronSimError("it must have five fields")
        timing.next_after(datetime(2000, 1, 1, tzinfo=UTC))
    except (CronSimError, StopIteration) as error:
        raise InvalidDefinition(
            f"The schedule {name!r} has a wrong cron {cron!r}: {str(error) or 'it never ticks'}."
        ) from None
    return timing

"""A worker's own admission: what its memory and its time allow it to start."""

import math
from typing import NamedTuple

from queuety_async.memory.gauge import MB, SAMPLE_EVERY, Gauge
from queuety_async.memory.profile import Profile
from queuety_async.memory.readings import SystemMemory

__all__ = ["IDLE_EVERY", "SAMPLE_EVERY", "Headroom", "Offer"]

SYSTEM_EVERY = 0.2
IDLE_EVERY = 0.05
RAMP_TIME = 0.65
Deferral = tuple[str, str]
"""A reason of `explain()`, and what it says of the worker."""


class Offer(NamedTuple):
    """For `queuety.claim_jobs`. The lists run beside the handlers' names."""

    room: int
    caps: list[int | None] | None = None
    needs: list[int | None] | None = None
    memory: int | None = None


class Headroom:
    def __init__(
        self, concurrency: int, most_bytes: int | None, headroom_bytes: int, system_headroom_bytes: int | None
    ) -> None:
        self.profiles: dict[str, Profile] = {}
        self.deferrals: dict[str, Deferral] = {}
        """The handlers that the last offer left out."""
        self._concurrency = concurrency
        self._gauge = Gauge(self.profiles.values())
        self._ceiling = math.inf if most_bytes is None else most_bytes - headroom_bytes
        self._system = None if system_headroom_bytes is None else SystemMemory()
        self._system_headroom = system_headroom_bytes or 0
        self._system_ceiling = math.inf
        self._system_at = -math.inf
        self._is_watching = most_bytes is not None or self._system is not None
        self._ramp_step = RAMP_TIME / max(7, math.ceil(math.log2(concurrency)))

    @property
    def rss(self) -> int:
        return self._gauge.rss

    @property
    def is_learning(self) -> bool:
        """Whether a job is running whose handler's memory is not known yet."""
        return any(profile.running and not profile.is_known for profile in self.profiles.values())

    def glance(self, now: float) -> None:
        self._gauge.sample(now)

    def is_exhausted(self, is_idle: bool) -> bool:
        """Whether the process has reached `max_memory_mb`, with what its jobs will give back left out."""
        return (self.rss if is_idle else self._gauge.baseline) >= self._ceiling

    def sample(self, now: float) -> bool:
        """Read the memory and learn from it. True if a handler may now run more jobs at once."""
        self._gauge.sample(now)
        ramping = [profile for profile in self.profiles.values() if profile.running and not profile.is_known]
        return sum(self._widen_ramp(profile, now) for profile in ramping) > 0

    def ended(
        self, profile: Profile, started: float, has_completed: bool, in_thread: bool, now: float
    ) -> None:
        """Call it as a job ends, while it still counts as running."""
        gauge = self._gauge
        gauge.ended(profile, started, in_thread, now)
        if has_completed and not profile.is_known:
            profile.is_known = True
            if profile.running == 1:
                profile.kept_bytes = min(profile.peak_bytes, gauge.rss - gauge.baseline)
        elif not profile.is_known and gauge.grew_at < started:
            # Jobs that fail at once may never have reached their allocation, but they show no danger either.
            profile.ramp = min(profile.ramp + 1, self._concurrency)

    def offer(self, room: int, is_idle: bool, seconds_left: float | None, now: float) -> Offer:
        self.refresh(now, IDLE_EVERY if is_idle else 0)
        projected = self._gauge.projected()
        own, system = self._ceiling - projected, self._system_ceiling - projected
        free = min(own, system)
        if is_idle and own < 0:
            room = min(room, 1)
        self.deferrals = {}
        caps: list[int | None] = []
        needs: list[int | None] = []
        unmetered = 0
        for profile in self.profiles.values():
            need, cap = profile.peak_bytes, None
            if need > system and profile.kept_bytes and not profile.running:
                need, cap = max(0, need - profile.kept_bytes), 1
            deferral = _deferral(profile, need, math.inf if is_idle else own, system, seconds_left)
            if deferral is None and self._is_watching and not profile.is_known:
                cap = profile.ramp - profile.running
                if cap <= 0:
                    deferral = "ramp", f"runs {profile.running} of its jobs while it learns their memory"
            if deferral is not None:
                self.deferrals[profile.name], cap = deferral, 0
            caps.append(cap)
            # A need that can't bind is left out, which lets the claim take such jobs in bulk.
            if need * room * 8 <= free:
                unmetered = max(unmetered, need * room)
                needs.append(None)
            else:
                needs.append(need)
        if not any(need is not None for need in needs):
            return Offer(room, caps if any(cap is not None for cap in caps) else None)
        memory = max(1, int(free) - unmetered)
        # With nothing running, one job is admitted whatever it needs, so that none waits for ever.
        return Offer(room, caps, [min(need, memory) if need and is_idle else need for need in needs], memory)

    def refresh(self, now: float, slack: float = 0) -> None:
        """Renew the readings that are old. An idle worker does so as it waits, not when a job arrives."""
        gauge = self._gauge
        if self._system is not None and now - self._system_at >= SYSTEM_EVERY + slack:
            gauge.sample(now)
            self._system_at, available = now, self._system.available()
            self._system_ceiling = (
                math.inf if available is None else gauge.rss + available - self._system_headroom
            )
        elif now - gauge.sampled_at >= SAMPLE_EVERY + slack:
            gauge.sample(now)

    def _widen_ramp(self, profile: Profile, now: float) -> bool:
        if profile.ramp_at is None or profile.running < profile.ramp:
            profile.ramp_at = now + self._ramp_step - SAMPLE_EVERY
        elif now >= profile.ramp_at and now - self._gauge.grew_at > 2 * SAMPLE_EVERY:
            profile.ramp, profile.ramp_at = profile.ramp * 2, now + self._ramp_step - SAMPLE_EVERY / 2
            return True
        return False


def _deferral(
    profile: Profile, need: int, own: float, system: float, seconds_left: float | None
) -> Deferral | None:
    for reason, left, where in (
        ("memory", own, "under max_memory_mb"),
        ("system_memory", system, "in its container or host"),
    ):
        if need > left:
            return (
                reason,
                f"has {max(0, left) // MB:.0f} MB left {where}; this job needs about {need // MB} MB",
            )
    if seconds_left is not None and (seconds := max(profile.seconds, profile.longest)) > seconds_left:
        left = max(0, seconds_left)
        return "time", f"has {left:.1f} seconds left of its time budget; this job takes about {seconds:.1f}"
    return None

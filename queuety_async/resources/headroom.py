"""A worker's own admission: what its memory and its time allow it to start.

Jobs share one heap, so a job's memory can't be read. It is inferred in two ways: growth that the
running jobs' profiles don't explain is shared among them, and a drop as a job ends was that job's.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from queuety_async.resources.memory import SystemMemory, process_memory
from queuety_async.resources.profile import Profile

MB = 1 << 20
SAMPLE_EVERY = 0.02
SYSTEM_EVERY = 0.2
RAMP_TIME = 0.7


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
        self.deferrals: dict[str, tuple[str, str]] = {}
        """The handlers that the last offer left out, each with the reason and its detail."""
        self.rss = self._baseline = process_memory()
        self._ceiling = None if most_bytes is None else most_bytes - headroom_bytes
        self._system = None if system_headroom_bytes is None else SystemMemory()
        self._system_headroom = system_headroom_bytes or 0
        self._system_ceiling: int | None = None
        self._is_watching = most_bytes is not None or self._system is not None
        self._ramp_step = RAMP_TIME / max(1, math.ceil(math.log2(concurrency)))
        self._sampled_at = self._system_at = -math.inf
        self._is_growing = False

    @property
    def is_exhausted(self) -> bool:
        """Whether the process has reached `max_memory_mb`, with what its jobs will give back left out."""
        return self._ceiling is not None and self._baseline >= self._ceiling

    def sample(self, now: float) -> bool:
        """Read the memory and learn from it. True if a handler may now run more jobs at once."""
        self._sampled_at = now
        rss = process_memory()
        growth, self.rss = rss - self.rss, rss
        self._is_growing = growth > 2 * MB
        active = [profile for profile in self.profiles.values() if profile.running]
        unexplained = min(growth, rss - self._baseline - _expected(active))
        learners = [profile for profile in active if profile.declared_bytes is None]
        learners = [profile for profile in learners if not profile.is_known] or learners
        if unexplained > 0 and learners:
            share = unexplained // sum(profile.running for profile in learners)
            for profile in learners:
                profile.measure(profile.peak_bytes + share)
        self._baseline = min(rss, max(self._baseline, rss - _expected(active)))
        if self._system is not None and now - self._system_at >= SYSTEM_EVERY:
            self._system_at, available = now, self._system.available()
            self._system_ceiling = None if available is None else rss + available - self._system_headroom
        return sum(self._widen_ramp(profile, now) for profile in active if not profile.is_known) > 0

    def ended(
        self, profile: Profile, seconds: float, has_completed: bool, in_thread: bool, now: float
    ) -> None:
        """Call it as a job ends, while it still counts as running."""
        if not profile.is_known or (seconds > SAMPLE_EVERY / 2 and self.rss - self._baseline > 4 * MB):
            before = self.rss
            self.sample(now)
            if before - self.rss > MB:
                # Threads free their memory side by side, so one drop may be several jobs'.
                profile.measure((before - self.rss) // (profile.running if in_thread else 1))
            profile.is_known = profile.is_known or has_completed

    def offer(self, room: int, is_idle: bool, seconds_left: float | None, now: float) -> Offer:
        if now - self._sampled_at >= SAMPLE_EVERY:
            self.sample(now)
        profiles = self.profiles.values()
        projected = max(self.rss, self._baseline + _expected(profiles))
        own = math.inf if self._ceiling is None else self._ceiling - projected
        system = math.inf if self._system_ceiling is None else self._system_ceiling - projected
        free = min(own, system)
        if is_idle and own < 0:
            room = min(room, 1)
        self.deferrals = {}
        caps: list[int | None] = []
        needs: list[int | None] = []
        unmetered = 0
        for profile in profiles:
            need = profile.peak_bytes
            deferral = _deferral(profile, math.inf if is_idle else own, system, seconds_left)
            if deferral is None and self._is_watching and not profile.is_known:
                caps.append(max(0, profile.ramp - profile.running))
                if not caps[-1]:
                    deferral = (
                        "ramp",
                        f"runs {profile.running} of its jobs while it learns how much memory they take",
                    )
            else:
                caps.append(None if deferral is None else 0)
            if deferral is not None:
                self.deferrals[profile.name] = deferral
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

    def _widen_ramp(self, profile: Profile, now: float) -> bool:
        if profile.ramp_at is None or profile.running < profile.ramp:
            profile.ramp_at = now + self._ramp_step - SAMPLE_EVERY
        elif now >= profile.ramp_at and not self._is_growing:
            profile.ramp, profile.ramp_at = profile.ramp * 2, now + self._ramp_step - SAMPLE_EVERY / 2
            return True
        return False


def _expected(profiles: Iterable[Profile]) -> int:
    return sum([profile.running * profile.peak_bytes for profile in profiles if profile.running])


def _deferral(
    profile: Profile, own: float, system: float, seconds_left: float | None
) -> tuple[str, str] | None:
    need = profile.peak_bytes
    if need > own:
        return (
            "memory",
            f"has {max(0, own) // MB:.0f} MB left under max_memory_mb; this job needs about {need // MB} MB",
        )
    if need > system:
        return (
            "system_memory",
            f"has {max(0, system) // MB:.0f} MB left in its container or host; this job needs about {need // MB} MB",
        )
    if seconds_left is not None and (seconds := max(profile.seconds, profile.longest)) > seconds_left:
        return (
            "time",
            f"has {max(0, seconds_left):.1f} seconds left of its time budget; this job takes about {seconds:.1f}",
        )
    return None

"""A worker's own admission: what its memory and its time allow it to start."""

import math
from typing import NamedTuple

from queuety_async.memory.container import Container, MemoryShare
from queuety_async.memory.gauge import MB, SAMPLE_EVERY, ChildProcesses, Gauge
from queuety_async.memory.profile import Profile

__all__ = ["IDLE_EVERY", "SAMPLE_EVERY", "Headroom", "Offer"]

SYSTEM_EVERY = 0.2
IDLE_EVERY = 0.05
RAMP_TIME = 0.65
"""How long a new handler takes to reach full concurrency, if its jobs turn out to be light."""
AMPLE = 8192 * MB
ASSUMED_NEED = 100 * MB
FIRST_READING = 0.01
"""With `AMPLE` memory free, a new handler's first job is watched only this long. Each further job is then
taken to need `ASSUMED_NEED`."""
RETRY_TOO_LARGE = 3600
"""A learned peak can be wrong, and only a job that runs can correct it. So when one hasn't fit for this
long, an idle worker tries a job anyway."""
MOST_CONTENDED_OFFERS = 5
Deferral = tuple[str, str]
"""A reason of `explain()`, and what it says of the worker."""


class Offer(NamedTuple):
    """What a claim may take."""

    room: int
    caps: dict[str, int]
    """The most jobs of each handler that is limited so."""
    needs: dict[str, int]
    """The bytes that a job takes, for each handler whose jobs must be counted against `memory`."""
    memory: int | None
    is_contended: bool
    """Whether a neighbor's claim had memory set aside, so that another offer is worth making in a moment."""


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
        self._container = None
        if system_headroom_bytes is not None:
            self._container = Container(self._gauge, system_headroom_bytes)
        self._is_watching = most_bytes is not None or self._container is not None
        self._contended_offers = 0
        self._ramp_step = RAMP_TIME / max(7, math.ceil(math.log2(concurrency)))

    @property
    def rss(self) -> int:
        return self._gauge.rss

    @property
    def is_learning(self) -> bool:
        """Whether a job is running whose handler's memory is not known yet."""
        return bool(self._ramping())

    def count_children(self, children: ChildProcesses) -> None:
        self._gauge.children = children

    def glance(self, now: float) -> None:
        """Read the memory and learn from it."""
        self._gauge.sample(now)
        if self._container is not None:
            self._container.publish()
        for profile in self._ramping():
            if profile.watched_since is None:
                profile.watched_since = now

    def is_exhausted(self, is_idle: bool) -> bool:
        """Whether the process has reached `max_memory_mb`, with what its jobs will give back left out."""
        return (self.rss if is_idle else self._gauge.baseline) >= self._ceiling

    def sample(self, now: float) -> bool:
        """`glance`, and widen the ramps. True if a handler may now run more jobs at once."""
        self.glance(now)
        return sum(self._widen_ramp(profile, now) for profile in self._ramping()) > 0

    def _ramping(self) -> list[Profile]:
        return [profile for profile in self.profiles.values() if profile.running and not profile.is_known]

    def ended(
        self, profile: Profile, started: float, has_completed: bool, in_thread: bool, now: float
    ) -> None:
        """Call it as a job ends, while it still counts as running."""
        gauge = self._gauge
        gauge.ended(profile, started, in_thread, now)
        profile.too_large_since = None
        if has_completed and not profile.is_known:
            profile.is_known = True
            if profile.running == 1:
                profile.kept_bytes = min(profile.peak_bytes, gauge.rss - gauge.baseline)
        elif not profile.is_known and gauge.grew_at < started:
            # Jobs that fail at once may never have reached their allocation, but they show no danger either.
            profile.ramp = min(profile.ramp + 1, self._concurrency)

    def offer(self, room: int, is_idle: bool, seconds_left: float | None, now: float) -> Offer:
        """What the next claim may take. Call `end_claim` once its jobs have started, or it has failed."""
        self.refresh(now, IDLE_EVERY if is_idle else 0)
        peaks = {profile.peak_bytes for profile in self.profiles.values()}
        share = self._reserve(peaks, room, now)
        own = self._ceiling - self._gauge.projected()
        free = min(own, share.left, share.for_claim)
        # A neighbor that froze during its claim must not keep this worker trying.
        self._contended_offers = self._contended_offers + 1 if share.is_contended else 0
        is_contended = 0 < self._contended_offers <= MOST_CONTENDED_OFFERS
        if is_idle and own < 0:
            room = min(room, 1)
        # A need far too small to matter is left out, which lets the claim take such jobs in bulk.
        small = free / (8 * max(1, room))
        unmetered = max([peak for peak in peaks if peak <= small], default=0)
        # Most handlers need no closer look, and a worker may have hundreds.
        doubtful = [
            profile
            for profile in self.profiles.values()
            if profile.peak_bytes > small
            or not profile.is_known
            or profile.too_large_since is not None
            or seconds_left is not None
        ]
        self.deferrals = {}
        caps: dict[str, int] = {}
        needs: dict[str, int] = {}
        for profile in doubtful:
            need, cap = _need_and_cap(profile, share.left, is_idle, now)
            deferral = _deferral(profile, need, math.inf if is_idle else own, share.left, seconds_left)
            if deferral is None and self._is_watching and not profile.is_known:
                cap = profile.ramp - profile.running
                if cap <= 0:
                    deferral = "ramp", f"runs {profile.running} of its jobs while it learns their memory"
            if deferral is not None:
                self.deferrals[profile.name], cap = deferral, 0
            if cap is not None:
                caps[profile.name] = cap
            if need > small:
                needs[profile.name] = need
            else:
                unmetered = max(unmetered, need)
        memory = None if free == math.inf else max(1, int(free) - unmetered * room)
        if memory is not None and is_idle:
            # With nothing running, one job is admitted whatever it needs, so that none waits for ever.
            needs = {name: min(need, memory) for name, need in needs.items()}
        return Offer(room, caps, needs, memory, is_contended)

    def _reserve(self, peaks: set[int], room: int, now: float) -> MemoryShare:
        if self._container is None:
            return MemoryShare(math.inf, math.inf)
        after_loading = {
            each.peak_bytes - each.kept_bytes for each in self.profiles.values() if each.kept_bytes
        }
        return self._container.reserve(peaks | after_loading, room, now)

    def end_claim(self) -> None:
        """Give the other workers back the memory that the last offer set aside, and its jobs don't need."""
        if self._container is not None:
            self._container.end_reservation()

    def close(self) -> None:
        if self._container is not None:
            self._container.close()

    def refresh(self, now: float, slack: float = 0) -> None:
        """Renew the readings that are old. An idle worker does so as it waits, not when a job arrives."""
        if self._container is not None and now - self._container.read_at >= SYSTEM_EVERY + slack:
            self._container.read(now)
        elif now - self._gauge.sampled_at >= SAMPLE_EVERY + slack:
            self.glance(now)

    def _widen_ramp(self, profile: Profile, now: float) -> bool:
        is_steady = now - self._gauge.grew_at > 2 * SAMPLE_EVERY
        is_watched = profile.watched_since is not None and now - profile.watched_since >= FIRST_READING
        if is_steady and is_watched and profile.ramp < (ample := self._ramp_with_ample_memory(profile)):
            profile.ramp = ample
        elif profile.ramp_at is None or profile.running < profile.ramp:
            profile.ramp_at = now + self._ramp_step - SAMPLE_EVERY
            return False
        elif is_steady and now >= profile.ramp_at:
            profile.ramp *= 2
        else:
            return False
        profile.ramp_at = now + self._ramp_step - SAMPLE_EVERY / 2
        return True

    def _ramp_with_ample_memory(self, profile: Profile) -> int:
        free, workers = self._ceiling - self._gauge.projected(), 1
        if self._container is not None:
            free, workers = min(free, self._container.left()), self._container.workers
        if free < AMPLE:
            return 0
        return int(min(self._concurrency, free / workers / max(ASSUMED_NEED, profile.peak_bytes)))


def _need_and_cap(profile: Profile, left: float, is_idle: bool, now: float) -> tuple[int, int | None]:
    """What a job needs of the `left` bytes in the container, and how many may start if that is limited."""
    if profile.peak_bytes <= left:
        profile.too_large_since = None
        return profile.peak_bytes, None
    if profile.too_large_since is None:
        profile.too_large_since = now
    if is_idle and profile.declared_bytes is None and now - profile.too_large_since >= RETRY_TOO_LARGE:
        return 0, 1
    if profile.kept_bytes and not profile.running:
        return max(0, profile.peak_bytes - profile.kept_bytes), 1
    return profile.peak_bytes, None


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

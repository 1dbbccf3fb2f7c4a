"""Infer what each handler's jobs take from the memory of the one process that they share.

When the process grows by more than the profiles explain, the growth is put down to the handler that is
running. If several are running, each is suspected of all of it, because an even share would let the heavy
one start too many jobs. A suspicion is dropped when a job of that handler ends without any growth, or when
another handler's jobs give that memory back as they end.
"""

import math
from collections.abc import Collection
from statistics import median_low
from typing import Protocol

from queuety_async.memory.profile import Profile
from queuety_async.memory.readings import highest_process_memory, process_memory

MB = 1 << 20
NOISE = 2 * MB
SAMPLE_EVERY = 0.02


class ChildProcesses(Protocol):
    """Processes that run jobs for this one. Their memory counts as its own."""

    @property
    def is_starting(self) -> bool: ...

    def memory(self) -> list[tuple[str | None, int]]:
        """For each process, the name of the handler that it is running, if any, and its bytes."""


class Gauge:
    def __init__(self, profiles: Collection[Profile]) -> None:
        self.rss = process_memory()
        self.baseline = self.rss
        """What the process holds apart from its running jobs."""
        self.sampled_at = self.grew_at = -math.inf
        self.children: ChildProcesses | None = None
        self._profiles = profiles
        self._highest = highest_process_memory()
        self._rose_at = -math.inf
        """When the memory last stood more than `NOISE` above its lowest, however slowly it got there."""
        self._lowest = self.rss
        """Since then."""

    def projected(self) -> int:
        """The process's memory once its running jobs have taken all that they are expected to."""
        return max(self.rss, self.baseline + self._expected())

    def sample(self, now: float) -> None:
        before, self.rss, self.sampled_at = self.rss, process_memory(), now
        if self.children is not None:
            self._add_children(self.children, now)
        record, self._highest = self._highest, highest_process_memory()
        # If the process's highest memory has risen, a peak may have come and gone since the last sample.
        top = max(self.rss, self._highest) if self._highest > record + NOISE else self.rss
        if top - before > NOISE:
            self.grew_at = now
        if top - self._lowest > NOISE:
            self._rose_at, self._lowest = now, self.rss
        self._lowest = min(self._lowest, self.rss)
        if top > before:
            self._attribute(top, top - before)
        self.baseline = min(self.rss, max(self.baseline, self.rss - self._expected()))

    def ended(self, profile: Profile, started: float, in_thread: bool, now: float) -> None:
        """Call it as a job ends, while it still counts as running."""
        before = self.rss
        # Many light jobs together hold more than NOISE. But one of them can give back only what it took.
        may_drop = before - self.baseline > NOISE and (profile.peak_bytes > NOISE or self._rose_at >= started)
        if may_drop or not profile.is_known or now - self.sampled_at >= SAMPLE_EVERY:
            self.sample(now)
        drop, drops = before - self.rss, profile.drops
        if not profile.suspected_bytes and max(drop, profile.dropped_bytes, *drops) <= NOISE:
            return  # Most jobs teach nothing, and have no earlier doubt to clear.
        if in_thread and drop <= NOISE and self.grew_at >= started and self._undeclared() == [profile]:
            # A thread frees its memory before we hear of its end, so an earlier sample saw the drop.
            return
        # One drop could be another handler's doing, so only the smaller of the last two counts.
        size = min(drop, drops[-1] if drops else 0)
        if in_thread:  # Threads free their memory side by side, so one drop may come from several jobs.
            size = min(size, max(profile.sure_bytes, profile.suspected_bytes))
        drops.append(drop)
        if self.grew_at < started and drop <= NOISE:
            profile.suspect_at_most(0)
            profile.judge_by_drops(0)
        else:
            profile.judge_by_drops(median_low([each for each in drops if each > NOISE] or [0]))
        if size > NOISE:
            profile.measure(size)
            left = max(0, self._unexplained(self.rss) + profile.sure_bytes)
            for other in self._undeclared():
                if other is not profile:
                    other.suspect_at_most(other.sure_bytes + left // other.running)

    def _add_children(self, children: ChildProcesses, now: float) -> None:
        for handler, size in children.memory():
            self.rss += size
            # A child runs one job, so here nothing has to be inferred.
            for profile in self._profiles:
                if profile.name == handler:
                    profile.measure(size)
        if children.is_starting:
            self.grew_at = now  # Its job has not begun, so nothing says yet that it is light.

    def _attribute(self, top: int, growth: int) -> None:
        undeclared, excess = self._undeclared(), self._unexplained(top)
        if excess <= 0:
            return
        for profile in undeclared:
            if profile.is_known and growth > profile.kept_bytes // 2:
                profile.kept_bytes = 0
            if len(undeclared) == 1:
                profile.measure(profile.sure_bytes + min(growth, excess) // profile.running)
            else:
                most = profile.sure_bytes + excess // profile.running
                profile.suspect(min(most, profile.peak_bytes + growth // profile.running))

    def _undeclared(self) -> list[Profile]:
        return [profile for profile in self._profiles if profile.running and profile.declared_bytes is None]

    def _expected(self) -> int:
        return sum([profile.running * profile.peak_bytes for profile in self._profiles if profile.running])

    def _unexplained(self, memory: int) -> int:
        return memory - self.baseline - sum([each.running * each.sure_bytes for each in self._profiles])

"""What a worker knows about one handler: how long it takes, and how much memory."""

from collections import deque
from typing import Any

DOUBT = 2 << 20
"""While a suspicion passes what is sure by more than this, no peak is reported to other workers."""


class Profile:
    def __init__(self, name: str, declared_bytes: int | None) -> None:
        self.name = name
        self.declared_bytes = declared_bytes
        self.running = 0
        self.is_known = declared_bytes is not None
        self.sure_bytes = declared_bytes or 0
        self.measured_bytes = 0
        """The most that this worker has seen and not yet reported."""
        self.suspected_bytes = 0
        """What a job takes if growth that several handlers may have caused was all this one's."""
        self.kept_bytes = 0
        """What its first job left in the process, such as a model that the next needn't load."""
        self.drops: deque[int] = deque(maxlen=5)
        """How far the process's memory fell as each of its latest jobs ended."""
        self.dropped_bytes = 0
        """What those drops suggest that a job takes."""
        self.peak_bytes = self.sure_bytes
        """What a job is expected to take. Every claim reads it for every handler, so it is kept ready."""
        self.seconds = 0.0
        self.ramp = 1
        """Until its memory is known, the most of its jobs that may run at once."""
        self.ramp_at: float | None = None
        """When the ramp may next be widened."""
        self.watched_since: float | None = None
        """When the memory was first read with one of its jobs running."""
        self.too_large_since: float | None = None
        """Since when its peak has been more than the container has left."""
        self._reset()

    def _reset(self) -> None:
        self.completed = self.failed = 0
        self.total = self.longest = self.waited = 0.0

    def _update_peak(self) -> None:
        self.peak_bytes = self.declared_bytes or max(
            self.sure_bytes, self.suspected_bytes, self.dropped_bytes
        )

    def suspect(self, size: int) -> None:
        if self.declared_bytes is None:
            self.suspected_bytes = max(self.suspected_bytes, size)
            self._update_peak()

    def suspect_at_most(self, size: int) -> None:
        self.suspected_bytes = min(self.suspected_bytes, size)
        self._update_peak()

    def judge_by_drops(self, size: int) -> None:
        self.dropped_bytes = size
        self._update_peak()

    def measure(self, size: int) -> None:
        """One of its jobs was seen to take this much."""
        self.measured_bytes = max(self.measured_bytes, size)
        if self.declared_bytes is None:
            self.sure_bytes = max(self.sure_bytes, size)
            self._update_peak()

    def take_report(self) -> dict[str, Any] | None:
        """What its jobs did since the last report, as a row of `handler_minutes`."""
        # A job that was released counts too: once() must learn that it takes at least this long.
        if not self.total:
            return None
        is_sure = self.is_known and self.peak_bytes <= self.sure_bytes * 1.1 + DOUBT
        report = {
            "handler": self.name,
            "completed": self.completed,
            "failed": self.failed,
            "total_seconds": self.total,
            "longest_seconds": self.longest,
            "waited_seconds": self.waited,
            "peak_bytes": self.measured_bytes if is_sure else None,
        }
        self.seconds = max(self.seconds, self.longest)
        if is_sure:
            self.measured_bytes = 0
        self._reset()
        return report

    def adopt(self, seconds: float | None, peak_bytes: int | None) -> None:
        """Take on what all workers have seen of this handler."""
        self.seconds = seconds or 0.0
        if self.declared_bytes is not None:
            return
        if peak_bytes is not None:
            self.is_known, self.sure_bytes = True, max(peak_bytes, self.measured_bytes)
        elif not self.running and not self.completed:
            self.is_known, self.sure_bytes = False, self.measured_bytes
            self.ramp, self.ramp_at, self.watched_since = 1, None, None
        self._update_peak()

"""What a worker knows about one handler: how long it takes, and how much memory."""

from typing import Any


class Profile:
    __slots__ = (
        "completed", "declared_bytes", "failed", "is_known", "longest", "measured_bytes", "name", "peak_bytes",
        "ramp", "ramp_at", "running", "seconds", "total", "waited",
    )  # fmt: skip

    def __init__(self, name: str, declared_bytes: int | None) -> None:
        self.name = name
        self.declared_bytes = declared_bytes
        self.running = 0
        self.is_known = declared_bytes is not None
        self.peak_bytes = declared_bytes or 0
        self.seconds = 0.0
        self.ramp = 1
        """Until its memory is known, the most of its jobs that may run at once."""
        self.ramp_at: float | None = None
        self._reset()

    def _reset(self) -> None:
        self.completed = self.failed = self.measured_bytes = 0
        self.total = self.longest = self.waited = 0.0

    def measure(self, size: int) -> None:
        """One of its jobs was seen to take this much."""
        self.measured_bytes = max(self.measured_bytes, size)
        if self.declared_bytes is None:
            self.peak_bytes = max(self.peak_bytes, size)

    def take_report(self) -> dict[str, Any] | None:
        """What its jobs did since the last report, as a row of `handler_minutes`."""
        if not self.completed and not self.failed:
            return None
        report = {
            "handler": self.name,
            "completed": self.completed,
            "failed": self.failed,
            "total_seconds": self.total,
            "longest_seconds": self.longest,
            "waited_seconds": self.waited,
            "peak_bytes": self.measured_bytes if self.is_known else None,
        }
        self.seconds = max(self.seconds, self.longest)
        self._reset()
        return report

    def adopt(self, seconds: float | None, peak_bytes: int | None) -> None:
        """Take on what all workers have seen in the last hour."""
        self.seconds = seconds or 0.0
        if self.declared_bytes is not None:
            return
        if peak_bytes is not None:
            self.is_known, self.peak_bytes = True, max(peak_bytes, self.measured_bytes)
        elif not self.running and not self.completed:
            self.is_known, self.peak_bytes, self.ramp, self.ramp_at = False, self.measured_bytes, 1, None

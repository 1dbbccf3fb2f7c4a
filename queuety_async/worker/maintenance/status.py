"""Tell the database how this worker is doing, and learn how handlers have done on all workers."""

from typing import Any, NamedTuple

import msgspec

from queuety_async.memory.headroom import Headroom
from queuety_async.store.listener import POLL
from queuety_async.values import codec
from queuety_async.worker.known_handlers import KnownHandlers

PROFILES_EVERY = 5.0


class WorkerReport(NamedTuple):
    """`queuety.worker_report`. `deferrals` and `handler_stats` are JSON."""

    status: str
    memory_bytes: int
    deferrals: str
    handler_stats: str | None
    handlers_digest: str


class HandlerProfile(msgspec.Struct):
    """`queuety.handler_profile`."""

    handler: str
    seconds: float | None
    peak_bytes: int | None


class StatusReporter:
    def __init__(self, headroom: Headroom, handlers: KnownHandlers) -> None:
        self.handlers = handlers
        self.is_draining = False
        """A draining worker claims nothing more, and stops once its jobs are settled."""
        self.has_profiles = False
        """Claims go by the profiles, so none is made until they have come."""
        self._headroom = headroom
        self._report_at = self._profiles_at = 0.0

    @property
    def has_unreported_attempts(self) -> bool:
        return any(profile.total for profile in self._headroom.profiles.values())

    def make_report_due(self) -> None:
        self._report_at = 0.0

    def forget_profiles(self) -> None:
        self.has_profiles, self._profiles_at = False, 0.0

    def wants_profiles(self, now: float) -> bool:
        return now >= self._profiles_at

    def take_report_if_due(self, now: float) -> WorkerReport | None:
        if now < self._report_at:
            return None
        self._report_at = now + POLL * 0.9  # A little early, so that each poll brings one.
        headroom = self._headroom
        stats = [report for profile in headroom.profiles.values() if (report := profile.take_report())]
        return WorkerReport(
            status="draining" if self.is_draining else "working",
            memory_bytes=headroom.rss,
            deferrals=codec.dump(headroom.deferrals),
            handler_stats=codec.dump(stats) if stats else None,
            handlers_digest=self.handlers.digest,
        )

    def adopt_profiles(self, rows: list[Any], now: float) -> None:
        self.has_profiles, self._profiles_at = True, now + PROFILES_EVERY
        stored = {profile.handler: profile for profile in (HandlerProfile(*row) for row in rows)}
        for name, profile in self._headroom.profiles.items():
            found = stored.get(name)
            profile.adopt(found.seconds if found else None, found.peak_bytes if found else None)

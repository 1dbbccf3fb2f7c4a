"""The bodies that a worker has in memory. Keeping one only saves a replay: no other worker knows of it."""

import time

from queuety_async.durable.driver import Driver
from queuety_async.durable.engine.report import Accepted, BodyReport, BodyWaits
from queuety_async.workflows.engine.move import Move

KEEP_FOR = 5.0
MOST_KEPT = 5000
MOST_KEPT_FOR_A_SLOT = 20
"""A worker with very many slots keeps more."""


class KeptBody:
    __slots__ = ("driver", "kept_at", "position", "revision", "unconfirmed")

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.position = 0
        """It has all of its record that is in the run's history up to here."""
        self.revision: int | None = None
        """The run's revision after its last report, if the run then had nothing else for it."""
        self.unconfirmed: BodyReport | None = None
        """While a report is not known to be accepted, the body may have seen what the record lacks."""
        self.kept_at = 0.0

    def confirm(self, move: Move) -> bool:
        """Note a move of its run that has committed. False unless that took its report, and can go on."""
        accepted, body = move.reply, move.progress.body
        if not isinstance(accepted, Accepted) or accepted.report is not self.unconfirmed:
            return False
        self.driver.committed(accepted)
        assert body is not None
        if body.report_number != self.driver.report_number:
            return False
        self.unconfirmed, self.position = None, move.progress.entries
        self.revision = move.run.revision + 1 if body.job is None and body.news == body.news_heard else None
        return True


class KeptBodies:
    """Those that have no job just now, the oldest first."""

    def __init__(self, slots: int) -> None:
        self.by_run: dict[int, KeptBody] = {}
        self._most = max(MOST_KEPT, slots * MOST_KEPT_FOR_A_SLOT)

    def take(self, run_id: int) -> KeptBody | None:
        kept = self.by_run.pop(run_id, None)
        if kept is not None and kept.unconfirmed is not None:
            kept.driver.unload()
            return None
        return kept

    def keep(self, run_id: int, kept: KeptBody, report: BodyReport) -> None:
        """Keep a body that has made `report`, unless nothing can wake it soon."""
        kept.unconfirmed, kept.kept_at = report, time.monotonic()
        waiting = report.then
        is_of_use = isinstance(waiting, BodyWaits) and (
            waiting.name is not None or (waiting.due_in is not None and waiting.due_in < KEEP_FOR)
        )
        self.drop(run_id)
        # Calls run in the order in which they were made. So the oldest bodies are needed first, and
        # making room by dropping them would have every body replay.
        if is_of_use and len(self.by_run) < self._most:
            self.by_run[run_id] = kept
        else:
            kept.driver.unload()

    def drop(self, run_id: int) -> None:
        if (kept := self.by_run.pop(run_id, None)) is not None:
            kept.driver.unload()

    def drop_idle(self, longer_than: float = KEEP_FOR) -> None:
        before, idle = time.monotonic() - longer_than, []
        for run_id, kept in self.by_run.items():
            if kept.kept_at > before:
                break
            idle.append(run_id)
        for run_id in idle:
            self.drop(run_id)

"""The part of an exchange that maintains the schema, about once a second and whenever something is due."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from queuety_async.store.listener import POLL
from queuety_async.worker.alarm import Alarm
from queuety_async.worker.claiming.pacing import Pacing
from queuety_async.worker.durable.bodies import Bodies
from queuety_async.worker.health import Health
from queuety_async.worker.maintenance.housekeeping import Housekeeping
from queuety_async.worker.maintenance.status import StatusReporter, WorkerReport
from queuety_async.worker.registration import Registration
from queuety_async.worker.running.attempt import HeldJobs
from queuety_async.worker.running.runner import Runner
from queuety_async.worker.settling.settler import Settler

LIST_HELD_JOBS_EVERY = 5.0
DUE_RUNS_AT_ONCE = 500


class MaintenanceRequest(NamedTuple):
    """`queuety.maintenance_request`."""

    handlers: list[str]
    schedules: list[str]
    seconds_since_reconnection: float | None
    most_due_runs: int
    skipped_runs: list[int]
    report: WorkerReport | None
    held_jobs: HeldJobs | None
    wants_profiles: bool


class TaskFailure(msgspec.Struct):
    """`queuety.task_failure`."""

    task: str
    cause: str


class MaintenanceReply(msgspec.Struct):
    """`queuety.maintenance_reply`."""

    database_time: float
    due_runs: list[int]
    cancelled_jobs: list[int]
    has_due_schedules: bool
    workers_have_changed: bool
    has_unfilled_jobs: bool
    next_due_in: float | None
    rivals: int
    profiles: list[Any] | None
    failures: list[Any] | None


class Maintainer:
    activity = "Maintenance"
    reply_column = "maintained"

    def __init__(
        self,
        registration: Registration,
        status: StatusReporter,
        runner: Runner,
        settler: Settler,
        housekeeping: Housekeeping,
        alarm: Alarm,
        health: Health,
        held_jobs: Callable[[], HeldJobs],
        bodies: Bodies,
        pacing: Pacing,
    ) -> None:
        self._pacing = pacing
        self._bodies = bodies
        self._registration = registration
        self._status = status
        self._runner = runner
        self._settler = settler
        self._housekeeping = housekeeping
        self._alarm = alarm
        self._health = health
        self._held_jobs = held_jobs
        self._due_at = 0.0
        self._list_held_jobs_at = time.monotonic() + LIST_HELD_JOBS_EVERY
        self._last_reply: MaintenanceReply | None = None
        self._housekeeping_seen = 0
        self._failing_tasks: set[str] = set()

    @property
    def found_nothing(self) -> bool:
        """Whether nothing was due the last time, and no housekeeping can have added jobs since."""
        last = self._last_reply
        return (
            last is not None
            and not last.due_runs
            and (last.next_due_in is None or last.next_due_in > 0)
            and self._housekeeping_seen == self._housekeeping.tasks_finished
        )

    def hurry(self, within: float = 0) -> None:
        self._due_at = min(self._due_at, time.monotonic() + within if within else 0)
        self._alarm.ring()

    def report_status_now(self) -> None:
        self._status.make_report_due()
        self.hurry()

    def ask_for_profiles(self) -> None:
        self._status.forget_profiles()
        self.report_status_now()

    def due_at(self, now: float) -> float:
        return self._due_at

    async def prepare(self, now: float) -> MaintenanceRequest | None:
        # When more runs are due than one reply holds, the next ones are fetched as the last are moved.
        has_backlog = self._last_reply is not None and len(self._last_reply.due_runs) >= DUE_RUNS_AT_ONCE
        if now < self._due_at and not (has_backlog and self._settler.is_moving_runs):
            return None
        self._due_at = now + POLL
        self._housekeeping_seen = self._housekeeping.tasks_finished
        reconnected_at = self._registration.reconnected_at
        return MaintenanceRequest(
            handlers=self._status.handlers.names,
            schedules=self._housekeeping.schedule_names,
            seconds_since_reconnection=None if reconnected_at is None else now - reconnected_at,
            most_due_runs=DUE_RUNS_AT_ONCE,
            skipped_runs=self._settler.runs_to_skip(now),
            report=self._status.take_report_if_due(now),
            held_jobs=self._held_jobs_if_due(now),
            wants_profiles=self._status.wants_profiles(now),
        )

    def receive(self, reply: Any, now: float) -> None:
        self._last_reply = found = MaintenanceReply(*reply)
        self._note_failures([TaskFailure(*row) for row in found.failures or ()])
        if found.profiles is not None:
            self._status.adopt_profiles(found.profiles, now)
        self._pacing.rivals = found.rivals
        self._settler.add_due_runs(found.due_runs, now)
        if found.cancelled_jobs:
            self._runner.stop("cancelled", set(found.cancelled_jobs))
        self._bodies.maintain(found.database_time, now)
        self._runner.maintain(found.database_time)
        if found.next_due_in is not None and not found.failures:
            self.hurry(max(found.next_due_in, 0.002))
        if not self._status.is_draining:
            self._housekeeping.start_due(
                found.database_time,
                has_due_schedules=found.has_due_schedules,
                has_unfilled_jobs=found.has_unfilled_jobs,
                workers_have_changed=found.workers_have_changed,
            )

    def undo(self, own_error: Exception | None) -> None:
        self._due_at = 0.0
        if own_error is not None:
            # Without stored profiles a worker only starts more carefully, so its claims need not wait.
            self._status.has_profiles = True

    def _held_jobs_if_due(self, now: float) -> HeldJobs | None:
        """The database takes back any other job that it has down as this worker's."""
        if now < self._list_held_jobs_at:
            return None
        self._list_held_jobs_at = now + LIST_HELD_JOBS_EVERY
        self._runner.end_abandoned()
        return self._held_jobs()

    def _note_failures(self, failures: list[TaskFailure]) -> None:
        failing = {failure.task for failure in failures}
        for task in self._failing_tasks - failing:
            self._health.worked(task)
        for failure in failures:
            self._health.failed(failure.task, failure.cause)
        self._failing_tasks = failing

"""A claimed job, and what has become of this attempt at it."""

import asyncio
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import msgspec

from queuety_async.jobs.handler import Handler
from queuety_async.jobs.outcome import Outcome
from queuety_async.memory.profile import Profile
from queuety_async.worker.running.fan_outs import LocalFanOut
from queuety_async.worker.running.transaction import HandlerTransaction
from queuety_async.workflows.engine.events import JobEnded
from queuety_async.workflows.engine.run import ExceededLimit, Run

StopReason = Literal["timeout", "cancelled", "release"]


class ClaimedStep(msgspec.Struct, gc=False):
    """`queuety.claimed_step`: what a job of a run has beyond a plain job."""

    run_id: int
    role: str
    step_name: str | None
    epoch: int
    index: int | None
    cost_units: int
    # Of a fan-out's branches only the first has the following, since those on one worker share their run.
    revision: int
    definition: str
    progress: str
    state: str | None
    trees: list[int] | None

    @property
    def run(self) -> Run:
        return Run(self.run_id, self.revision, self.definition, self.progress, self.state, self.trees)


class ClaimedJob(msgspec.Struct, gc=False):
    """`queuety.claimed_job`. A large payload is left out, for the job to fetch when it starts."""

    id: int
    handler: str
    payload: str | None
    attempt: int
    max_attempts: int
    timeout: float
    waited: float
    units_key: str | None
    large_value_memory: int | None
    backoff: str | None
    has_group: bool
    is_suspect: bool
    trace: str | None
    owner: Any
    """A `queuety.job_owner`, or `None` if the job has no account, no tags and no parent run."""
    step: Any
    """A row that `ClaimedStep` reads, or `None` in a plain job."""


class Claim(msgspec.Struct, gc=False):
    """What the jobs that were claimed together share."""

    token: int
    """It never repeats. A job that was taken back has another, so whatever this attempt writes misses."""
    worker_id: int
    started_at: float
    """By `time.monotonic()`."""
    database_time: float


class HeldJobs(NamedTuple):
    """`queuety.held_jobs`: all that a worker is running or has yet to settle, each with its claim's token."""

    ids: list[int]
    claims: list[int]


class Attempt:
    """Once it has ended, it has a `result` (a plain job completed) or an `outcome`, or it `is_settled`."""

    # Most attempts leave these as they are, so they cost them nothing.
    step: ClaimedStep | None = None
    run: Run | None = None
    fan_out: LocalFanOut | None = None
    task: asyncio.Task[None] | None = None
    transaction: HandlerTransaction | None = None
    permits: set[int] | None = None
    """The ids of the permits that its handler holds."""
    items: "list[Attempt] | None" = None
    """In the attempt that stands for a whole batch: one for each of its jobs."""
    has_begun = False
    """Whether the handler has been called."""
    has_single_attempt_step = False
    """In a durable function: whether it has stopped a step that must not begin again."""
    is_interruptible = False
    stop_reason: StopReason | None = None
    stopped_at = 0.0
    result: str | None = None
    outcome: Outcome | None = None
    event: JobEnded | None = None
    """The outcome as its run gets it, if the run must move with it."""
    is_settled = False
    """Whether the handler's own transaction has stored the completion."""
    pauses = 0
    """How many of the handler's tasks are in a wait that doesn't count against its timeout."""
    _paused_at = 0.0
    _paused_seconds = 0.0
    _paused_database_seconds = 0.0
    _has_paused_lately = False

    def __init__(self, job: ClaimedJob, claim: Claim, handler: Handler, profile: Profile) -> None:
        self.job = job
        self.claim = claim
        self.handler = handler
        self.profile = profile

    @property
    def slot_holder(self) -> "Attempt":
        """The attempt in whose slot it runs. The steps of a durable function share their body's."""
        return self

    @property
    def deadline(self) -> float:
        return self.claim.started_at + self.job.timeout + self._paused_seconds

    @contextmanager
    def timeout_paused(self) -> Iterator[None]:
        """The handler's timeout stands still for as long as any of its tasks is in such a block."""
        if not self.pauses:
            self._paused_at = time.monotonic()
        self.pauses += 1
        try:
            yield
        finally:
            self.pauses -= 1
            self._has_paused_lately = True
            if not self.pauses:
                self._paused_seconds += time.monotonic() - self._paused_at

    def is_overdue(self, database_time: float, last_database_time: float) -> bool:
        """By the database's clock. The time between two of its readings doesn't count if it holds a pause."""
        if self.pauses or self._has_paused_lately:
            self._has_paused_lately = False
            self._paused_database_seconds += database_time - max(last_database_time, self.claim.database_time)
        return database_time - self.claim.database_time - self._paused_database_seconds > self.job.timeout

    @property
    def log_fields(self) -> dict[str, object]:
        return {
            "job_id": self.job.id,
            "workflow_id": self.step and self.step.run_id,
            "handler": self.job.handler,
            "attempt": self.job.attempt,
        }

    def is_named_by(self, job_ids: Collection[int], reason: StopReason) -> bool:
        """Whether a request to stop these jobs applies to it."""
        return self.job.id in job_ids

    def stop(self, reason: StopReason, now: float) -> None:
        """Ask it to stop. A thread can't be made to, and keeps its slot until it returns."""
        if self.stop_reason is None:
            self.stop_reason, self.stopped_at = reason, now
            if self.is_interruptible and self.task is not None:
                self.task.cancel()

    def end_with(
        self, outcome: Outcome, *, fails_run: bool = False, exceeded: ExceededLimit | None = None
    ) -> None:
        """Give it an outcome other than success. Its run hears only of a burial."""
        self.result, self.outcome, self.event = None, outcome, None
        if outcome.status == "buried" and (step := self.step) is not None:
            self.event = JobEnded(outcome, step.epoch, step.index, step.cost_units, None, fails_run, exceeded)

"""One attempt at a `step()`. It runs on the worker's own loop, under the claim of its body's job."""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable
from inspect import isawaitable
from typing import Any, NoReturn

import msgspec

from queuety_async.context import AttachmentKind, WrongPlace, running
from queuety_async.durable.engine.reactions import ALLOWANCE
from queuety_async.durable.engine.report import Stopped
from queuety_async.durable.replay.calls import Call
from queuety_async.durable.replay.mistakes import calling_line
from queuety_async.durable.replay.record import AttemptFailed, Failure, Result
from queuety_async.durable.requests import FailedWithDetails, StepRequest
from queuety_async.errors import (
    Abort,
    BudgetExceeded,
    DatabaseUnavailable,
    InvalidPayload,
    QueuetyError,
    RetryLater,
)
from queuety_async.jobs.backoff import delay_after
from queuety_async.spend.charges import job_was_lost
from queuety_async.values import codec
from queuety_async.values.text import described
from queuety_async.values.units import seconds
from queuety_async.worker.durable.host import Host
from queuety_async.worker.running import failures
from queuety_async.worker.running.attempt import Attempt, Claim
from queuety_async.worker.running.context import JobContext
from queuety_async.writes.batch import Emission
from queuety_async.writes.emitter import NUMBERS_OF_A_STEP, StepOfJob

log = logging.getLogger("queuety")

EMIT = "SELECT (queuety.emit_chunks($1::text::jsonb))[1]"

TIMED_BY_MAINTENANCE = 60.0
"""A timeout this long needs no timer of its own, since being a second late makes no difference to it."""
SHORTEST_CHECK = 0.05

StepOutcome = Result | AttemptFailed | Stopped


class StepContext(JobContext):
    _is_durable = True
    _attempt: "StepAttempt"

    @property
    def _step_of_job(self) -> StepOfJob:  # type: ignore[override]
        return StepOfJob(self._attempt.place, self._attempt.call.name, self._attempt.number)

    def _call_job(self, job: Any, *_: Any) -> NoReturn:
        raise WrongPlace(
            f"The step {self.step_name!r} calls the job {job._handler.name!r} ({calling_line()}), which "
            "would run it with no admission and no record. Call the job from the function's body."
        )

    async def _fetch(self, kind: AttachmentKind, name: str) -> str | None:
        if kind == "checkpoint":
            raise WrongPlace(
                f"The step {self.step_name!r} can't use checkpoint(). Make each part a step of its own."
            )
        return await super()._fetch(kind, name)

    async def _emit_in_transaction(self, data: str) -> None:
        """For the body's own `emit()`, which commits with its place in the record."""
        await self.transaction()
        attempt = self._attempt
        assert attempt.transaction is not None
        emission = Emission(self.job_id, attempt.claim.token, attempt.place * NUMBERS_OF_A_STEP, [data])
        [(is_held,)] = await attempt.transaction.connection.fetch(EMIT, codec.dump([emission]))
        if not is_held:
            raise job_was_lost(self.job_id)


class StepAttempt(Attempt):
    """It has the job's id and claim, but a number, a timeout and a transaction of its own."""

    _timer: asyncio.TimerHandle | None = None

    def __init__(
        self, of_body: Attempt, call: Call[Any], number: int, conflicts: int, place: int, host: Host
    ) -> None:
        """`conflicts` is how often the step's transaction has lost to another before."""
        self.request: StepRequest = call.request
        job = msgspec.structs.replace(of_body.job, attempt=number, timeout=self.request.attempts.timeout)
        claim = Claim(of_body.claim.token, of_body.claim.worker_id, time.monotonic(), host.now())
        super().__init__(job, claim, of_body.handler, of_body.profile)
        self.step = of_body.step
        self.call = call
        self.number = number
        self.conflicts = conflicts
        self.place = place
        self._of_body = of_body
        self._host = host

    @property
    def slot_holder(self) -> Attempt:
        return self._of_body

    async def make(self, commit: Callable[["StepAttempt", Result], Awaitable[None]]) -> StepOutcome | None:
        """`None` if nothing is left to record: it was stopped, or `commit` has joined its transaction."""
        try:
            if self.number > self.request.attempts.most:
                raise Abort("its worker died, or lost its lease, on its last attempt")
            value = await self._call()
            result = Result(self.call.id, self._host.now(), self._encoded(value))
            if self.transaction is None:
                return result
            await commit(self, result)
            return None
        except BaseException as error:
            if self.transaction is not None:
                await self.transaction.roll_back()
            if self.stop_reason == "timeout":
                return self._failed(TimeoutError(f"it ran past its timeout of {self.job.timeout:g} seconds"))
            return self._failed(error) if self.stop_reason is None else None

    async def _call(self) -> object:
        if self.stop_reason is not None:
            raise asyncio.CancelledError
        context = StepContext(self, self._host.services)
        context.step_name = self.call.name
        running.set(context)
        if self.job.timeout < TIMED_BY_MAINTENANCE:
            self._keep_timeout()
        self.is_interruptible = True
        try:
            value = self.request.make()
            if isawaitable(value):
                value = await value
        finally:
            self.is_interruptible = False
            if self._timer is not None:
                self._timer.cancel()
                self._timer = None
            if context.has_writes:
                await context.finish_writes()
        if self.stop_reason is not None:
            raise asyncio.CancelledError
        return value

    def _keep_timeout(self) -> None:
        """The deadline moves while the step waits for a charge or a permit."""
        now = time.monotonic()
        if (left := self.deadline - (self._paused_at if self.pauses else now)) > 0 or self.pauses:
            self._timer = asyncio.get_running_loop().call_later(
                max(left, SHORTEST_CHECK) if self.pauses else left, self._keep_timeout
            )
        else:
            self.stop("timeout", now)

    def _encoded(self, value: object) -> str:
        try:
            return self.request.encode(value)
        except InvalidPayload as error:
            raise Abort(f"{error} ({self.call.line})") from None

    def _failed(self, error: BaseException) -> StepOutcome:
        id, now, attempts = self.call.id, self._host.now(), self.request.attempts
        cause = failures.deciding_error(error)
        why = str(cause) if isinstance(cause, FailedWithDetails) else described(cause)
        if isinstance(cause, BudgetExceeded):
            if (exceeded := failures.exceeded_run_limit(cause)) and exceeded.budget != ALLOWANCE:
                return Stopped(f"The step {id.name!r} failed: {why}", exceeded)
            return Result(id, now, failure=Failure.of(cause))
        if isinstance(cause, RetryLater):
            wait = seconds(cause.seconds, "RetryLater's seconds", allow_zero=True)
            return AttemptFailed(id, self.number - 1, now + wait, why)
        conflicts = self.conflicts
        is_conflict = self.transaction is not None and self.transaction.is_our_conflict(cause)
        if is_conflict and conflicts < failures.FREE_CONFLICTS and attempts.most > 1:
            # As in a job, this is no fault of the step's. The random wait parts steps that overlap.
            wait = random.uniform(0, min(3600, (now - self.claim.database_time) * 2 ** (conflicts + 1)))
            return AttemptFailed(id, self.number - 1, now + wait, why, conflicts + 1)
        if (
            id.kind == "operation"
            and isinstance(cause, QueuetyError)
            and not isinstance(cause, DatabaseUnavailable)
        ):
            return Result(id, now, failure=Failure.of(cause))
        is_last = self.number >= attempts.most or isinstance(cause, Abort | WrongPlace)
        fate = "has failed" if is_last else f"failed attempt {self.number}"
        level, fields = logging.ERROR if is_last else logging.WARNING, self.log_fields
        log.log(
            level,
            "Step %r of run %d %s: %r",
            id.name,
            fields["workflow_id"],
            fate,
            why,
            exc_info=error,
            extra=fields,
        )
        if is_last:
            details = codec.dump(cause.details) if isinstance(cause, FailedWithDetails) else None
            failure = Failure("JobFailed", f"The step {id.name!r} failed: {why}", details=details)
            return Result(id, now, failure=failure)
        return AttemptFailed(
            id, self.number, now + delay_after(self.number, attempts.backoff), why, conflicts
        )

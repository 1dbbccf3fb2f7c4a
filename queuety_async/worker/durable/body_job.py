"""The job of a body: run the body's steps until it has none left."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from queuety_async.context import Context
from queuety_async.durable.engine.body_step import BODY_TIMEOUT, body_of
from queuety_async.durable.engine.report import BodyReport, Stopped
from queuety_async.durable.replay.calls import Call
from queuety_async.durable.replay.record import CallId, Result
from queuety_async.errors import NeedsOtherCode, RetryLater
from queuety_async.worker.durable.claimed_body import ClaimedBody
from queuety_async.worker.durable.host import Host
from queuety_async.worker.durable.kept import KeptBody
from queuety_async.worker.durable.step import StepAttempt, StepOutcome
from queuety_async.worker.running.attempt import Attempt, StopReason
from queuety_async.workflows.engine.run import Run

AsyncWork = Callable[["BodyJob"], Awaitable[BodyReport | None]]
"""What only the job's own task can do, since it must wait. It may give the report that ends the job.

It is not a bound method, which would leave the job in a cycle for the garbage collector.
"""


class BodyJob:
    """It goes round three stages: tell the body what has happened, commit that, and start the next steps.

    Whoever finishes one stage begins the next, so the job's own task sleeps from one step to another.
    One report is under way at a time, and the body is told nothing meanwhile.
    """

    _report: BodyReport
    """The latest one."""
    _to_start: list[Call[Any]]
    """The steps that follow from it."""
    _async_work: asyncio.Future[AsyncWork]
    """It is done while the job's own task is busy with such work, and once that task is told to stop."""

    def __init__(self, attempt: Attempt, host: Host) -> None:
        self.body = ClaimedBody(attempt, host)
        self._attempt = attempt
        self._host = host
        self._steps: dict[CallId, StepAttempt] = {}
        self._ended: list[StepOutcome] = []
        self._waiting_to_commit: list[asyncio.Future[None]] = []
        """A future for each step that waits to commit its own transaction."""
        self._news = self._steps_begun = 0
        self._has_changed = True
        self._is_committing = self._has_made_steps = False
        self._must_leave: Exception | None = None
        """What a step's task has found that ends the job."""

    async def work(self, kept: KeptBody | None, context: Context) -> BodyReport:
        """The report with which the job ends."""
        await self.body.begin(kept, context)
        try:
            while True:
                self._async_work = self._host.loop.create_future()
                self._go_on()
                async_work = await self._async_work
                if (last_report := await async_work(self)) is not None:
                    return last_report
        except BaseException:
            try:
                await self._stop_steps()
            finally:
                self.body.driver.unload()
            raise

    def hear_of_news(self, count: int) -> None:
        if count > self._news:
            self._news = count
            self._go_on_soon()

    def keep_time(self, database_time: float, last_database_time: float, now: float) -> None:
        """Steps time out by the database's clock too. The job's own timeout ends only a blocked loop."""
        longest = BODY_TIMEOUT
        for step in self._steps.values():
            longest = max(longest, step.job.timeout)
            if step.is_interruptible and step.is_overdue(database_time, last_database_time):
                step.stop("timeout", now)
        claim = self._attempt.claim
        self._attempt.job.timeout = max(now - claim.started_at, database_time - claim.database_time) + longest

    # Telling the body.

    def _go_on_soon(self) -> None:
        """Whatever else happens in this pass of the event loop goes into the same report."""
        if not self._has_changed:
            self._has_changed = True
            self._host.loop.call_soon(self._go_on)

    def _go_on(self) -> None:
        """Take up what has happened, unless something is under way. That comes back here when it ends."""
        if self._is_committing or not self._has_changed or self._async_work.done():
            return
        try:
            if self._must_leave is not None:
                raise self._must_leave
            while self._waiting_to_commit:
                if not (may_commit := self._waiting_to_commit.pop(0)).cancelled():
                    self._is_committing = True
                    may_commit.set_result(None)
                    return
            if self._news > self.body.driver.news_heard:
                self._async_work.set_result(BodyJob._load)
            else:
                self._has_changed = False
                self._tell_and_report()
        except Exception as error:
            self._async_work.set_exception(error)

    async def _load(self) -> None:
        await self.body.load()
        if self.body.driver.difference is not None:
            self._news = self.body.driver.news_heard

    def _tell_and_report(self) -> None:
        body, steps = self.body, self._steps
        driver, now = body.driver, self._tell_outcomes()
        if steps and self._stop_unwanted_steps():
            return
        has_ended = driver.has_ended
        due = [] if has_ended else driver.due_steps(now)
        if steps:
            due = [call for call in due if call.id not in steps]
        report = self._report = driver.report(len(steps) + len(due), now)
        if driver.difference is not None and not has_ended:
            report.held = f"The run is held. {driver.difference}"
        is_stopping = body.move.progress.is_paused or (self._has_made_steps and self._host.is_draining())
        self._to_start = [] if is_stopping or report.held else due
        if not (self._to_start or steps or report.held):
            self._async_work.set_result(BodyJob._last_report)
        elif not body.must_commit(report):
            self._start_steps()
        elif body.record(report, self._recorded):
            self._is_committing = True
        else:
            self._async_work.set_result(BodyJob._commit_in_exchange)

    def _tell_outcomes(self) -> float:
        driver = self.body.driver
        for outcome in self._ended:
            if isinstance(outcome, Stopped):
                driver.stopped = driver.stopped or outcome
            else:
                driver.tell(outcome)
        self._ended.clear()
        now = self._host.now()
        driver.take_early_signals(now)
        if driver.difference is not None and body_of(self.body.move).cancel_reason is not None:
            driver.stopped = Stopped(str(driver.difference))
        return now

    # Committing.

    def _recorded(self, after: Run | None) -> None:
        self._is_committing = False
        if self._async_work.done():
            return
        if after is None:
            self._async_work.set_result(BodyJob._commit_in_exchange)
            return
        self.body.recorded(after)
        self._start_steps()
        if self._has_changed:
            self._go_on()

    async def _commit_in_exchange(self) -> None:
        await self.body.commit_in_exchange(self._report)
        self._start_steps()

    async def _last_report(self) -> BodyReport:
        await self._host.prepare_children(self.body.driver, self._report)
        return self._report

    async def _commit_with(self, step: StepAttempt, result: Result) -> None:
        """Record a step's result in its own transaction, once no other report is under way."""
        self._waiting_to_commit.append(may_commit := self._host.loop.create_future())
        self._has_changed = True
        self._go_on()
        try:
            await may_commit
            if step.stop_reason is not None or self._must_leave or result.call not in self.body.driver.steps:
                step.stop("cancelled", time.monotonic())
                raise asyncio.CancelledError
            if not await self.body.commit_in_transaction(step, result):
                self._must_leave = RetryLater(0)
                step.stop("release", time.monotonic())
                raise asyncio.CancelledError
        finally:
            if not may_commit.cancelled():
                self._is_committing = self._has_changed = False
                self._go_on_soon()

    # Starting and stopping steps.

    def _start_steps(self) -> None:
        body = self.body
        if self._report.held and not self._steps:
            raise NeedsOtherCode(f"Run {body.move.run.id} is held. {body.driver.difference}")
        if body.move.progress.is_paused:
            self._has_changed = self._has_changed or not self._steps  # With no step left, the job ends.
            return
        for call in self._to_start:
            self._steps_begun += 1
            number, conflicts = body.next_attempt(call.id)
            step = StepAttempt(self._attempt, call, number, conflicts, self._steps_begun, self._host)
            self._steps[call.id] = step
            step.task = self._host.loop.create_task(
                self._make(step),
                name=f"{body.move.definition.name}: {call.name}",
                context=step.request.variables.copy(),
            )

    async def _make(self, step: StepAttempt) -> None:
        try:
            if (outcome := await step.make(self._commit_with)) is not None:
                self._ended.append(outcome)
        except Exception as error:
            self._must_leave = error
        finally:
            del self._steps[step.call.id]
            self._has_made_steps, step.task = True, None
            if self._steps:
                self._go_on_soon()
            else:
                self._has_changed = True
                self._go_on()

    def _stop_unwanted_steps(self) -> bool:
        """True while any is still stopping. What the body does next may be meant to undo it."""
        driver = self.body.driver
        unwanted = [step for id, step in self._steps.items() if driver.has_ended or id not in driver.steps]
        for step in unwanted:
            step.stop("cancelled", time.monotonic())
        return bool(unwanted)

    async def _stop_steps(self) -> None:
        """The job keeps its slot until they have stopped."""
        reason: StopReason = "cancelled" if self._attempt.stop_reason == "cancelled" else "release"
        if any(step.request.attempts.most == 1 for step in self._steps.values()):
            self._attempt.has_single_attempt_step = True
        for step in self._steps.values():
            step.stop(reason, time.monotonic())
        for may_commit in self._waiting_to_commit:
            may_commit.cancel()
        # A job that is leaving for another reason may be told to stop meanwhile. It must still wait.
        cancel = None
        while tasks := [step.task for step in self._steps.values() if step.task and not step.task.done()]:
            try:
                await asyncio.wait(tasks)
            except asyncio.CancelledError as error:
                cancel = error
        if cancel is not None:
            raise cancel

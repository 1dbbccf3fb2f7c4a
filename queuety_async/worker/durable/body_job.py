"""The job of a body: bring the body up to date, and run its steps until it has none left."""

import asyncio
import time
from functools import partial
from typing import Any

from queuety_async.context import Context
from queuety_async.durable.context import Origin
from queuety_async.durable.driver import Driver
from queuety_async.durable.engine.accept import check_room
from queuety_async.durable.engine.body_step import BODY_TIMEOUT
from queuety_async.durable.engine.report import BodyReport, BodyWaits, Stopped
from queuety_async.durable.function import Durable
from queuety_async.durable.replay.calls import Call
from queuety_async.durable.replay.record import CallId, Result
from queuety_async.durable.storage import BodyRequest
from queuety_async.errors import Abort, BudgetExceeded, InvalidPayload, NeedsOtherCode, RetryLater
from queuety_async.worker.durable.host import Host
from queuety_async.worker.durable.kept import KeptBody
from queuety_async.worker.durable.step import StepAttempt, StepOutcome
from queuety_async.worker.running.arguments import read_state
from queuety_async.worker.running.attempt import Attempt, StopReason
from queuety_async.worker.running.executor import prepare_completion
from queuety_async.workflows.engine.move import Move
from queuety_async.workflows.engine.run import BodyProgress, Progress, Run, read_progress
from queuety_async.workflows.storage.mover import move_within


class BodyJob:
    """One report is under way at a time, and the body is told nothing meanwhile.

    Whenever the body may differ from its record, the job is released. Whoever claims it next replays.
    """

    kept: KeptBody

    def __init__(self, attempt: Attempt, context: Context, host: Host) -> None:
        assert attempt.run is not None and isinstance(attempt.handler, Durable)
        self.attempt = attempt
        self.run: Run = attempt.run
        self.steps: dict[CallId, StepAttempt] = {}
        self._function: Durable[Any, Any] = attempt.handler
        self._progress: Progress = read_progress(self.run.progress)
        self._context = context
        self._host = host
        self._ended: list[StepOutcome] = []
        self._lost: dict[CallId, int] = {}
        """The attempts that each step has lost with the workers that had this job before."""
        self._news = self._steps_begun = 0
        self._has_changed = False
        self._has_made_steps = False
        self._must_leave: Exception | None = None
        """What a step's task has found that ends the job."""
        self._reporting = asyncio.Lock()
        self._change: asyncio.Future[None] | None = None

    async def work(self, kept: KeptBody | None) -> BodyReport:
        """The report with which the job ends."""
        await self._begin(kept)
        try:
            while True:
                async with self._reporting:
                    self._has_changed = False
                    if (last_report := await self._go_on()) is not None:
                        return last_report
                if not self._has_changed:
                    self._change = self._host.loop.create_future()
                    await self._change
        except BaseException:
            await self._stop_steps()
            self.kept.driver.unload()
            raise

    def hear_of_news(self, count: int) -> None:
        if count > self._news:
            self._news = count
            self._wake()

    def keep_time(self, database_time: float, last_database_time: float, now: float) -> None:
        """Steps time out by the database's clock too. The job's own timeout ends only a blocked loop."""
        longest = BODY_TIMEOUT
        for step in self.steps.values():
            longest = max(longest, step.job.timeout)
            if step.is_interruptible and step.is_overdue(database_time, last_database_time):
                step.stop("timeout", now)
        claim = self.attempt.claim
        self.attempt.job.timeout = max(now - claim.started_at, database_time - claim.database_time) + longest

    async def _begin(self, kept: KeptBody | None) -> None:
        """Replay, unless the body is in memory. Only a new run, or one just seen, needs no load."""
        progress, body = self._progress, self._progress.body
        assert body is not None
        if kept is not None and (
            kept.driver.report_number < body.stopped_at_report
            or kept.driver.report_number > body.report_number
        ):
            kept.driver.unload()
            kept = None
        if kept is None:
            kept = KeptBody(await self._new_driver(body))
            is_behind = bool(body.length or body.reopening is not None)
        else:
            is_behind = kept.driver.report_number != body.report_number
        self.kept, driver = kept, kept.driver
        try:
            if (
                is_behind
                or body.news > driver.news_heard
                or (progress.unconsumed and progress.signals > driver.signals_heard)
            ):
                await self._load(is_first=True)
            else:
                driver.replay((), body, self._host.now())
                self._note_lost_attempts()
        except BaseException:
            driver.unload()
            raise

    async def _new_driver(self, body: BodyProgress) -> Driver:
        job, services = self._context, self._host.services
        assert job.workflow_id is not None
        origin = Origin(job.workflow_id, job.job_id, job.trace, job.resources, job.account, job.tags)
        make = partial(self._function.new_body, await read_state(self.attempt, services), origin)
        try:
            return Driver(make, body, self._host.now(), has_twin=services.registry.replays_as_it_goes)
        except InvalidPayload as error:
            if body.cancel_reason is not None:
                raise Abort(str(error)) from None
            raise NeedsOtherCode(f"Run {self.run.id} is held. {error}") from None

    async def _load(self, *, is_first: bool = False) -> None:
        kept, driver, step = self.kept, self.kept.driver, self.attempt.step
        assert step is not None
        loaded = await self._host.load(
            BodyRequest(step.run_id, kept.position, driver.report_number, driver.signals_heard)
        )
        body = loaded and loaded.progress.body
        if (
            not loaded
            or not body
            or body.job != step.epoch
            or (not is_first and body.report_number != driver.report_number)
        ):
            raise RetryLater(0)
        self.run, self._progress, kept.position = loaded.run, loaded.progress, loaded.progress.entries
        if is_first:
            driver.replay(loaded.facts, body, loaded.news.now)
            self._note_lost_attempts()
        if driver.difference is None:
            driver.hear(loaded.news, body, loaded.progress.signals)
        else:
            self._news = driver.news_heard

    def _note_lost_attempts(self) -> None:
        if lost := self.attempt.job.attempt - 1:
            self._lost = {call.id: lost for call in self.kept.driver.due_steps(self._host.now())}

    async def _go_on(self) -> BodyReport | None:
        """Tell the body what has happened, commit that, and start the steps that follow from it."""
        driver, host = self.kept.driver, self._host
        if self._must_leave is not None:
            raise self._must_leave
        if self._news > driver.news_heard:
            await self._load()
        now = self._tell_outcomes()
        if self.steps and self._stop_unwanted_steps():
            return None
        may_start = not self._progress.is_paused and driver.difference is None
        may_start = may_start and not (self._has_made_steps and host.is_draining())
        due = (
            [] if driver.has_ended else [call for call in driver.due_steps(now) if call.id not in self.steps]
        )
        report = driver.report(len(self.steps) + len(due), now)
        if report.calls and report.has_children:
            await host.prepare_children(driver, report)
        is_held = driver.difference is not None and not driver.has_ended
        if not self.steps and not (due and may_start) and not is_held:
            return report
        if is_held:
            report.held = f"The run is held. {driver.difference}"
        if self._must_commit(report):
            self._under_claim(report)
            # A run that was held has an error to clear, which only the exchange does.
            recorded = None if self._progress.error else await host.recorder.record(self.run, report)
            if recorded is None:
                self._confirm(await host.commit(self.run, report))
            else:
                self._confirm(*recorded)
        if is_held and not self.steps:
            raise NeedsOtherCode(f"Run {self.run.id} is held. {driver.difference}")
        if may_start and not self._progress.is_paused:
            for call in due:
                self._start(call)
        if not self.steps:
            self._wake()  # The run was paused meanwhile.
        return None

    def _tell_outcomes(self) -> float:
        driver = self.kept.driver
        ended, self._ended = self._ended, []
        for outcome in ended:
            if isinstance(outcome, Stopped):
                driver.stopped = driver.stopped or outcome
            else:
                driver.tell(outcome)
        now = self._host.now()
        driver.take_early_signals(now)
        body = self._progress.body
        if driver.difference is not None and body is not None and body.cancel_reason is not None:
            driver.stopped = Stopped(str(driver.difference))
        return now

    def _stop_unwanted_steps(self) -> bool:
        """True while any is still stopping. What the body does next may be meant to undo it."""
        driver = self.kept.driver
        unwanted = [step for id, step in self.steps.items() if driver.has_ended or id not in driver.steps]
        for step in unwanted:
            step.stop("cancelled", time.monotonic())
        return bool(unwanted)

    def _must_commit(self, report: BodyReport) -> bool:
        """A step that follows from nothing new can start at once, if the run's limits have room for it."""
        body, waiting = self._progress.body, report.then
        assert body is not None and isinstance(waiting, BodyWaits)
        if report.facts or report.calls or report.arrivals_read or report.signals_taken:
            return True
        if report.news_heard != body.news_heard:
            return True
        if waiting.due != body.due or waiting.signals != body.signals or report.held != self._progress.error:
            return True
        definition = self._host.services.definitions.get(self.run.definition)
        if definition is None:
            return True
        if definition.limits or self._progress.limits or body.cleanup_limit is not None:
            try:
                check_room(Move(definition, self.run, {}, ()), waiting.steps)
            except BudgetExceeded:
                return True
        return False

    def _under_claim(self, report: BodyReport) -> BodyReport:
        job = self.attempt.job
        report.job = (job.id, self.attempt.claim.token)
        if job.attempt > 1 and any(isinstance(fact, Result) for fact in report.facts):
            report.resets_attempts, job.attempt = True, 1
        self.kept.unconfirmed = report
        return report

    def _confirm(self, move: Move | None, after: Run | None = None) -> None:
        if move is None or not self.kept.confirm(move):
            raise RetryLater(0)
        self.run, self._progress = after or move.snapshot(), move.progress
        assert move.progress.body is not None
        self.hear_of_news(move.progress.body.news)

    def _start(self, call: Call[Any]) -> None:
        failed = self.kept.driver.body.record.failed_attempts.get(call.id)
        number = 1 + (failed.attempts if failed else 0) + (self._lost.pop(call.id, 0) if self._lost else 0)
        self._steps_begun += 1
        step = self.steps[call.id] = StepAttempt(self.attempt, call, number, self._steps_begun, self._host)
        if failed is not None:
            step.conflicts = failed.conflicts
        step.task = self._host.loop.create_task(
            self._make(step),
            name=f"{self._function.run_name}: {call.name}",
            context=step.request.variables.copy(),
        )

    async def _make(self, step: StepAttempt) -> None:
        try:
            if (outcome := await step.make(self._commit_with)) is not None:
                self._ended.append(outcome)
        except Exception as error:
            self._must_leave = error
        finally:
            del self.steps[step.call.id]
            self._has_made_steps, step.task = True, None
            self._wake()

    async def _commit_with(self, step: StepAttempt, result: Result) -> None:
        """Record a step's result in its own transaction. That may fail, so the body is told afterwards."""
        services, driver, transaction = self._host.services, self.kept.driver, step.transaction
        assert transaction is not None and self.run.id is not None
        async with self._reporting:
            if step.stop_reason is not None or self._must_leave or result.call not in driver.steps:
                step.stop("cancelled", time.monotonic())
                raise asyncio.CancelledError
            connection = await prepare_completion(transaction, step, services)
            report = self._under_claim(driver.report_of([result]))
            try:
                move = await move_within(services.registry, connection, self.run.id, report, self.run)
                if move.reply is not None:
                    await transaction.commit()
            finally:
                self.kept.unconfirmed = None
            self.kept.unconfirmed = report
            try:
                self._confirm(move)
            except RetryLater as error:
                self._must_leave = error
                step.stop("release", time.monotonic())
                raise
            driver.tell(result, is_stored=True)

    async def _stop_steps(self) -> None:
        """The job keeps its slot until they have stopped."""
        reason: StopReason = "cancelled" if self.attempt.stop_reason == "cancelled" else "release"
        if any(step.request.attempts.most == 1 for step in self.steps.values()):
            self.attempt.has_single_attempt_step = True
        for step in self.steps.values():
            step.stop(reason, time.monotonic())
        while tasks := [step.task for step in self.steps.values() if step.task and not step.task.done()]:
            await asyncio.wait(tasks)

    def _wake(self) -> None:
        self._has_changed = True
        if self._change is not None and not self._change.done():
            self._change.set_result(None)

"""The job of a body: bring the body up to date, and run its steps until it has none left."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from queuety_async.context import Context
from queuety_async.durable.context import Origin
from queuety_async.durable.driver import Driver
from queuety_async.durable.engine.accept import accept, check_room
from queuety_async.durable.engine.body_step import BODY_TIMEOUT, body_of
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
from queuety_async.workflows.engine.run import BodyProgress, Run
from queuety_async.workflows.storage.mover import move_within

Errand = Callable[["BodyJob"], Awaitable[BodyReport | None]]
"""What only the job's own task can do, since it must wait. It may give the report that ends the job.

It is not a bound method, which would leave the job in a cycle for the garbage collector.
"""


class BodyJob:
    """It goes round three stages: tell the body what has happened, commit that, and start the next steps.

    Whoever finishes one stage begins the next, so the job's own task sleeps from one step to another.
    One report is under way at a time, and the body is told nothing meanwhile.

    Whenever the body may differ from its record, the job is released. Whoever claims it next replays.
    """

    kept: KeptBody
    _move: Move
    """The run's next move, with nothing in it until a report is being committed."""
    _report: BodyReport
    """The latest one."""
    _errand: asyncio.Future[Errand]
    """It is done while the job's own task is busy with one, and once that task is told to stop."""

    def __init__(self, attempt: Attempt, context: Context, host: Host) -> None:
        assert isinstance(attempt.handler, Durable)
        self.attempt = attempt
        self.steps: dict[CallId, StepAttempt] = {}
        self._function: Durable[Any, Any] = attempt.handler
        self._context = context
        self._host = host
        self._ended: list[StepOutcome] = []
        self._to_start: list[Call[Any]] = []
        """The steps that follow from the latest report."""
        self._lost: dict[CallId, int] = {}
        """The attempts that each step has lost with the workers that had this job before."""
        self._news = self._steps_begun = 0
        self._has_changed = True
        self._is_committing = self._has_made_steps = False
        self._must_leave: Exception | None = None
        """What a step's task has found that ends the job."""
        self._turns: list[asyncio.Future[None]] = []
        """Of the steps that wait to commit their own transactions."""

    @property
    def run(self) -> Run:
        return self._move.run

    async def work(self, kept: KeptBody | None) -> BodyReport:
        """The report with which the job ends."""
        await self._begin(kept)
        try:
            while True:
                self._errand = self._host.loop.create_future()
                self._go_on()
                errand = await self._errand
                if (last_report := await errand(self)) is not None:
                    return last_report
        except BaseException:
            await self._stop_steps()
            self.kept.driver.unload()
            raise

    def hear_of_news(self, count: int) -> None:
        if count > self._news:
            self._news = count
            self._go_on_soon()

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
        run, services = self.attempt.run, self._host.services
        assert run is not None
        definition = services.definitions.get(run.definition) or await services.definitions.load(
            services.session.dedicated, run.definition
        )
        self._move = Move(definition, run, services.registry.guards, ())
        progress, body = self._move.progress, body_of(self._move)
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
        self._move, kept.position = self._move.anew(loaded.run), loaded.progress.entries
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

    def _go_on_soon(self) -> None:
        """Whatever else happens in this pass of the event loop goes into the same report."""
        if not self._has_changed:
            self._has_changed = True
            self._host.loop.call_soon(self._go_on)

    def _go_on(self) -> None:
        """Take up what has happened, unless something is under way. That comes back here when it ends."""
        if self._is_committing or not self._has_changed or self._errand.done():
            return
        try:
            if self._must_leave is not None:
                raise self._must_leave
            while self._turns:
                if not (turn := self._turns.pop(0)).cancelled():
                    self._is_committing = True
                    turn.set_result(None)
                    return
            if self._news > self.kept.driver.news_heard:
                self._errand.set_result(BodyJob._load)
            else:
                self._has_changed = False
                self._make_report()
        except Exception as error:
            self._errand.set_exception(error)

    def _make_report(self) -> None:
        driver, now = self.kept.driver, self._tell_outcomes()
        if self.steps and self._stop_unwanted_steps():
            return
        has_ended = driver.has_ended
        due = [] if has_ended else driver.due_steps(now)
        if self.steps:
            due = [call for call in due if call.id not in self.steps]
        report = self._report = driver.report(len(self.steps) + len(due), now)
        if driver.difference is not None and not has_ended:
            report.held = f"The run is held. {driver.difference}"
        is_stopping = self._move.progress.is_paused or (self._has_made_steps and self._host.is_draining())
        self._to_start = [] if is_stopping or report.held else due
        if not (self._to_start or self.steps or report.held):
            self._errand.set_result(BodyJob._last_report)
        elif not self._must_commit(report):
            self._start_steps()
        elif self._record(self._under_claim(report)):
            self._is_committing = True
        else:
            self._errand.set_result(BodyJob._commit_in_exchange)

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
        if driver.difference is not None and body_of(self._move).cancel_reason is not None:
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
        if report.facts or report.calls or report.arrivals_read or report.signals_taken:
            return True
        move, body, waiting = self._move, body_of(self._move), report.then
        assert isinstance(waiting, BodyWaits)
        if report.news_heard != body.news_heard or report.held != move.progress.error:
            return True
        if waiting.due != body.due or waiting.signals != body.signals:
            return True
        try:
            check_room(move, waiting.steps)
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

    def _record(self, report: BodyReport) -> bool:
        """Give the report's move to the recorder, if it is one for that."""
        move = self._move
        # A run that was held has an error to clear, which only the exchange does.
        if len(report.facts) != 1 or report.calls or report.given_up or report.held or move.progress.error:
            return False
        try:
            accept(move, report)
        except BudgetExceeded:
            return False
        return self._host.recorder.add(move, self._recorded)

    def _recorded(self, after: Run | None) -> None:
        self._is_committing = False
        if self._errand.done():
            return
        if after is None:
            self._errand.set_result(BodyJob._commit_in_exchange)
            return
        self.kept.confirm(self._move)
        self._move.go_on_from(after)
        self._start_steps()
        self._go_on()

    async def _commit_in_exchange(self) -> None:
        report = self._report
        await self._host.prepare_children(self.kept.driver, report)
        self._confirm(await self._host.commit(self.run, report))
        self._start_steps()

    async def _last_report(self) -> BodyReport:
        await self._host.prepare_children(self.kept.driver, self._report)
        return self._report

    def _confirm(self, move: Move | None) -> None:
        if move is None or not self.kept.confirm(move):
            raise RetryLater(0)
        self._move = move.anew(move.snapshot())
        self.hear_of_news(body_of(move).news)

    def _start_steps(self) -> None:
        if self._report.held and not self.steps:
            raise NeedsOtherCode(f"Run {self.run.id} is held. {self.kept.driver.difference}")
        if not self._move.progress.is_paused:
            for call in self._to_start:
                self._start(call)
        if not self.steps:
            self._has_changed = True  # The run was paused meanwhile.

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
            if self.steps:
                self._go_on_soon()
            else:
                self._has_changed = True
                self._go_on()

    async def _commit_with(self, step: StepAttempt, result: Result) -> None:
        """Commit a step's own transaction, once no other report is under way."""
        self._turns.append(turn := self._host.loop.create_future())
        self._has_changed = True
        self._go_on()
        try:
            await turn
            await self._record_in_transaction(step, result)
        finally:
            if not turn.cancelled():
                self._is_committing = self._has_changed = False
                self._go_on_soon()

    async def _record_in_transaction(self, step: StepAttempt, result: Result) -> None:
        """That may fail, so the body is told afterwards."""
        services, driver, transaction = self._host.services, self.kept.driver, step.transaction
        assert transaction is not None and self.run.id is not None
        if step.stop_reason is not None or self._must_leave or result.call not in driver.steps:
            step.stop("cancelled", time.monotonic())
            raise asyncio.CancelledError
        connection = await prepare_completion(transaction, step, services)
        report = self._under_claim(driver.report_with(result))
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
        for turn in self._turns:
            turn.cancel()
        while tasks := [step.task for step in self.steps.values() if step.task and not step.task.done()]:
            await asyncio.wait(tasks)

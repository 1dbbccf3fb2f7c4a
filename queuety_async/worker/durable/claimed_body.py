"""A body and its run, while this worker has the body's job: load what the one lacks, and move the other."""

from functools import partial
from typing import Any

from queuety_async.context import Context
from queuety_async.durable.context import Origin
from queuety_async.durable.driver import Driver
from queuety_async.durable.engine.accept import accept, check_room
from queuety_async.durable.engine.body_step import body_of
from queuety_async.durable.engine.report import BodyReport, BodyWaits
from queuety_async.durable.function import Durable
from queuety_async.durable.replay.record import CallId, Result
from queuety_async.durable.storage import BodyRequest
from queuety_async.errors import Abort, BudgetExceeded, InvalidPayload, NeedsOtherCode, RetryLater
from queuety_async.worker.durable.host import Host
from queuety_async.worker.durable.kept import KeptBody
from queuety_async.worker.durable.recorder import MOST_ENTRIES, OnAnswer
from queuety_async.worker.durable.step import StepAttempt
from queuety_async.worker.running.arguments import read_state
from queuety_async.worker.running.attempt import Attempt
from queuety_async.worker.running.executor import prepare_completion
from queuety_async.workflows.engine.move import Move
from queuety_async.workflows.engine.run import BodyProgress, Run
from queuety_async.workflows.storage.mover import move_within


class ClaimedBody:
    """Whenever the body may differ from its record, the job is released. Whoever claims it next replays."""

    kept: KeptBody
    driver: Driver
    move: Move
    """The run's next move, with nothing in it until a report is being committed."""

    def __init__(self, attempt: Attempt, host: Host) -> None:
        self._lost: dict[CallId, int] = {}
        """The attempts that each step has lost with the workers that had this job before."""
        self._attempt = attempt
        self._host = host

    async def begin(self, kept: KeptBody | None, context: Context) -> None:
        """Replay, unless the body is in memory. Only a new run, or one just seen, needs no load."""
        run, services = self._attempt.run, self._host.services
        assert run is not None
        definition = services.definitions.get(run.definition) or await services.definitions.load(
            services.session.dedicated, run.definition
        )
        self.move = Move(definition, run, services.registry.guards, ())
        progress, body = self.move.progress, body_of(self.move)
        if kept is not None and not body.stopped_at_report <= kept.driver.report_number <= body.report_number:
            kept.driver.unload()
            kept = None
        if kept is None:
            kept = KeptBody(self._new_driver(await read_state(self._attempt, services), body, context))
            is_behind = bool(body.length or body.reopening is not None)
        else:
            is_behind = kept.driver.report_number != body.report_number
        self.kept, driver = kept, kept.driver
        self.driver = driver
        try:
            if (
                is_behind
                or body.news > driver.news_heard
                or (progress.unconsumed and progress.signals > driver.signals_heard)
            ):
                await self.load(is_first=True)
            else:
                driver.replay((), body, self._host.now())
                self._note_lost_attempts()
        except BaseException:
            driver.unload()
            raise

    def _new_driver(self, arguments: str, body: BodyProgress, job: Context) -> Driver:
        function: Durable[Any, Any] = self._attempt.handler  # type: ignore[assignment]
        assert job.workflow_id is not None
        origin = Origin(job.workflow_id, job.job_id, job.trace, job.resources, job.account, job.tags)
        make = partial(function.new_body, arguments, origin)
        try:
            return Driver(make, body, self._host.now(), has_twin=function.registry.replays_as_it_goes)
        except InvalidPayload as error:
            if body.cancel_reason is not None:
                raise Abort(str(error)) from None
            raise NeedsOtherCode(f"Run {job.workflow_id} is held. {error}") from None

    async def load(self, *, is_first: bool = False) -> None:
        """Tell the body the news, unless it must be held."""
        kept, driver, step = self.kept, self.driver, self._attempt.step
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
        self.move, kept.position = self.move.anew(loaded.run), loaded.progress.entries
        if is_first:
            driver.replay(loaded.facts, body, loaded.news.now)
            self._note_lost_attempts()
        if driver.difference is None:
            driver.hear(loaded.news, body, loaded.progress.signals)

    def _note_lost_attempts(self) -> None:
        if lost := self._attempt.job.attempt - 1:
            self._lost = {call.id: lost for call in self.driver.due_steps(self._host.now())}

    def next_attempt(self, step: CallId) -> tuple[int, int]:
        """Its number, and how often the step's transaction has lost to another before."""
        lost = self._lost.pop(step, 0) if self._lost else 0
        failures = self.driver.body.record.failed_attempts
        if failures and (failed := failures.get(step)) is not None:
            return 1 + lost + failed.attempts, failed.conflicts
        return 1 + lost, 0

    def must_commit(self, report: BodyReport) -> bool:
        """A step that follows from nothing new can start at once, if the run's limits have room for it."""
        if report.facts or report.calls or report.arrivals_read or report.signals_taken:
            return True
        move, body, waiting = self.move, body_of(self.move), report.then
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

    def record(self, report: BodyReport, on_answer: OnAnswer) -> bool:
        """Give the report's move to the recorder, if it is one for that. `recorded` follows its success."""
        move = self.move
        if report.calls or report.given_up or report.held or len(report.facts) > MOST_ENTRIES:
            return False
        try:
            accept(move, self._under_claim(report))
        except BudgetExceeded:
            return False
        return self._host.recorder.add(move, on_answer)

    def recorded(self, after: Run) -> None:
        self.kept.confirm(self.move)
        self.move.go_on_from(after)

    async def commit_in_exchange(self, report: BodyReport) -> None:
        await self._host.prepare_children(self.driver, report)
        if not self._confirm(await self._host.commit(self.move.run, self._under_claim(report))):
            raise RetryLater(0)

    async def commit_in_transaction(self, step: StepAttempt, result: Result) -> bool:
        """That may fail, so the body is told afterwards. False if the job must be released."""
        services, run, transaction = self._host.services, self.move.run, step.transaction
        assert transaction is not None and run.id is not None
        connection = await prepare_completion(transaction, step, services)
        report = self._under_claim(self.driver.report_with(result))
        move = await move_within(services.registry, connection, run.id, report, run)
        if move.reply is not None:
            await transaction.commit()
        if not self._confirm(move):
            return False
        services.bodies.moved(run.id, move)
        self.driver.tell(result, is_stored=True)
        return True

    def _under_claim(self, report: BodyReport) -> BodyReport:
        job = self._attempt.job
        report.job = (job.id, self._attempt.claim.token)
        if job.attempt > 1 and any(isinstance(fact, Result) for fact in report.facts):
            report.resets_attempts, job.attempt = True, 1
        self.kept.unconfirmed = report
        return report

    def _confirm(self, move: Move | None) -> bool:
        if move is None or not self.kept.confirm(move):
            return False
        self.move = move.anew(move.snapshot())
        return True

"""A worker's durable functions: their bodies' jobs, the jobs that they call, and what stays in memory."""

import asyncio
import logging
from contextlib import suppress

import anyio
import asyncpg

from queuety_async.context import Context
from queuety_async.durable.driver import Driver
from queuety_async.durable.engine.reactions import fails_run, failure_of
from queuety_async.durable.engine.report import Accepted, BodyReport, CallEnded
from queuety_async.durable.replay.record import Failure, Result
from queuety_async.errors import DatabaseUnavailable, JobFailed, NotFound
from queuety_async.jobs.handle import JobHandle
from queuety_async.jobs.outcome import Outcome
from queuety_async.worker.collector import Collector
from queuety_async.worker.durable.body_job import BodyJob
from queuety_async.worker.durable.host import Host
from queuety_async.worker.durable.kept import KeptBodies
from queuety_async.worker.running.attempt import Attempt
from queuety_async.workflows.engine.move import Move

log = logging.getLogger("queuety")

COUNT_NEWS = "SELECT id, news FROM queuety.count_news($1)"
OBJECTS_OF_A_BODY = 70


class Bodies:
    def __init__(self, host: Host, slots: int) -> None:
        self._host = host
        self._jobs: dict[int, BodyJob] = {}
        """By run."""
        self._kept = KeptBodies(slots)
        self._collector = Collector(OBJECTS_OF_A_BODY)
        self._fitted_to = 0
        self._maintained_at = 0.0
        self._may_have_news = asyncio.Event()

    async def handle(self, attempt: Attempt, context: Context) -> None:
        """Carry out a job whose handler is a durable function."""
        job, step, claim = attempt.job, attempt.step, attempt.claim
        assert step is not None
        ended = CallEnded(Outcome(job.id, claim.token, "completed"), step.epoch, None, 0, "null")
        if step.role == "call":
            await self._read_awaited_job(int(job.payload or 0), ended)
            attempt.event = ended
            return
        self._host.saw_time(claim.database_time, claim.started_at)
        body_job = self._jobs[step.run_id] = BodyJob(attempt, self._host)
        if self._count() > self._fitted_to:
            self._fit_collector()
        try:
            ended.report = await body_job.work(self._kept.take(step.run_id), context)
        finally:
            if self._jobs.get(step.run_id) is body_job:
                del self._jobs[step.run_id]
        self._kept.keep(step.run_id, body_job.body.kept, ended.report)
        # The job's own reports have moved the run since the claim.
        attempt.run, attempt.event = body_job.body.move.run, ended

    async def call_ended(self, attempt: Attempt) -> None:
        """If the job's body is in memory and waits for nothing else, tell it now.

        The job's outcome, its place in the record and the next call then take one commit between them.
        Where several calls are under way, other workers may be doing the same, and all but one would
        have to replay. So those results go through the database, to a job of the body's.
        """
        step, event = attempt.step, attempt.event
        if step is None or event is None or attempt.transaction is not None:
            return
        kept = self._kept.by_run.get(step.run_id)
        if kept is None or kept.revision != step.revision or kept.unconfirmed is not None or fails_run(event):
            return
        driver, host = kept.driver, self._host
        host.saw_time(attempt.claim.database_time, attempt.claim.started_at)
        now, record = host.now(), driver.body.record
        due = driver.next_due(now)
        if (
            len(record.under_way) != 1
            or step.epoch not in record.numbered
            or (due is not None and due <= now)
        ):
            return
        del self._kept.by_run[step.run_id]
        failure = failure_of(event)
        driver.tell(Result(record.numbered[step.epoch], now, None if failure else event.output, failure))
        driver.take_early_signals(now)
        report = driver.report(len(driver.due_steps(now)), now)
        if driver.difference is not None or (
            report.has_children and not await self._can_start_children(driver, report)
        ):
            driver.unload()
            return
        attempt.event = CallEnded(
            event.outcome, event.epoch, None, event.cost_units, event.output, report=report, failure=failure
        )
        self._kept.keep(step.run_id, kept, report)

    def moved(self, run_id: int, move: Move) -> None:
        """This worker has committed a move of a durable function's run."""
        body = move.progress.body
        assert body is not None
        if isinstance(move.reply, Accepted):
            for why in move.reply.report.rejections:
                log.warning("Run %d has skipped a signal: %r", run_id, why, extra={"workflow_id": run_id})
        if (job := self._jobs.get(run_id)) is not None:
            job.hear_of_news(body.news)
        kept = self._kept.by_run.get(run_id)
        if kept is not None and move.reply is not None and not kept.confirm(move):
            self._kept.drop(run_id)

    def maintain(self, database_time: float, now: float) -> None:
        """Maintenance comes about once a second, and at once when a body with a job has news."""
        self._host.saw_time(database_time, now)
        self._kept.drop_idle()
        self._fit_collector()
        for job in self._jobs.values():
            job.keep_time(database_time, self._maintained_at, now)
        self._maintained_at = database_time
        if self._jobs:
            self._may_have_news.set()

    async def run(self) -> None:
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._host.recorder.run)
                await self._look_for_news()
        finally:
            self._kept.drop_idle(longer_than=0)
            self._collector.fit(0)

    async def _look_for_news(self) -> None:
        """A body whose steps are running makes no report, and so would not hear of a signal or a result."""
        while True:
            await self._may_have_news.wait()
            self._may_have_news.clear()
            with suppress(DatabaseUnavailable, asyncpg.PostgresError):  # The next maintenance asks again.
                for run_id, news in await self._host.services.fetch(COUNT_NEWS, list(self._jobs)):
                    if (job := self._jobs.get(run_id)) is not None:
                        job.hear_of_news(news)

    def _count(self) -> int:
        return len(self._jobs) + len(self._kept.by_run)

    def _fit_collector(self) -> None:
        self._fitted_to = self._count()
        self._collector.fit(self._fitted_to)

    async def _can_start_children(self, driver: Driver, report: BodyReport) -> bool:
        try:
            await self._host.prepare_children(driver, report)
        except Exception:
            return False  # The job's own outcome must be stored. The body's job meets this error again.
        return True

    async def _read_awaited_job(self, job_id: int, ended: CallEnded) -> None:
        """A body has asked for a job's `result()`. This job was held back until that one had ended."""
        try:
            value: str | None = await JobHandle(self._host.services.registry.db, job_id, str).result()
            ended.output = "null" if value is None else value
        except (JobFailed, NotFound) as error:
            ended.failure = Failure.of(error)

"""The runs that a worker must move, because jobs of theirs have ended or something of theirs is due."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter

from queuety_async.durable.engine.report import BodyReport, CallEnded
from queuety_async.errors import NeedsOtherCode, NotFound
from queuety_async.jobs.outcome import Outcome
from queuety_async.store.connections import Queries
from queuety_async.values.text import described, storable
from queuety_async.worker.running import failures
from queuety_async.worker.running.attempt import Attempt
from queuety_async.worker.running.services import Services
from queuety_async.worker.settling.stuck_runs import StuckRuns
from queuety_async.workflows.engine.events import Fail, RunEvent
from queuety_async.workflows.engine.move import Move
from queuety_async.workflows.engine.run import Run
from queuety_async.workflows.storage.commit import is_idle
from queuety_async.workflows.storage.planner import MoveRequest, plan

log = logging.getLogger("queuety")

QUICK_RETRIES = 2
"""A move is usually refused because the run had just moved on, and then the next try succeeds."""
MOST_RETRIES_WITHOUT_JOBS = 6
RETRY_HELD_AFTER = 0.5
RETRY_UNMOVABLE_AFTER = 10.0
NOTE_WHY = "SELECT queuety.note_why_runs_wait($1, $2, $3)"


class RunUpdate:
    """One run's ended attempts, and the move that they make. With no attempts, the run has something due."""

    __slots__ = ("attempts", "failure", "refusals", "reports", "request", "run_id", "timeouts")

    def __init__(self, run_id: int) -> None:
        self.run_id = run_id
        self.attempts: list[Attempt] = []
        self.reports: list[tuple[BodyReport, asyncio.Future[Move | None]]] = []
        """From the bodies of durable functions whose jobs go on running, each with the answer it awaits."""
        self.request: MoveRequest | None = None
        self.refusals = 0
        self.timeouts = 0
        self.failure: str | None = None
        """Why the run must fail, if the database can't store the move that it has due."""

    @property
    def size(self) -> int:
        """About how many bytes its move will take."""
        size = sum([report.size for report, _ in self.reports]) if self.reports else 0
        for attempt in self.attempts:
            if isinstance(attempt.event, CallEnded) and attempt.event.report is not None:
                size += attempt.event.report.size
            size += len((attempt.event and attempt.event.output) or "")
            size += len((attempt.run and attempt.run.state) or "")
        return size

    def answer_reports(self, move: Move | None) -> None:
        reports, self.reports = self.reports, []
        for _, answer in reports:
            if not answer.done():
                answer.set_result(move)


class RunUpdates:
    def __init__(self, services: Services, settle_alone: Callable[[Attempt], None]) -> None:
        """`settle_alone` takes an attempt whose outcome turns out to be of no use to its run."""
        self._services = services
        self._settle_alone = settle_alone
        self._waiting: dict[int, RunUpdate] = {}
        self._retry_at: dict[int, float] = {}
        self._stuck = StuckRuns()
        self._has_freed_stuck = False

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def attempts(self) -> Iterator[Attempt]:
        for update in self._waiting.values():
            yield from update.attempts

    def count_postponed_attempts(self) -> int:
        return sum([len(self._waiting[run_id].attempts) for run_id in self._retry_at])

    def due_at(self) -> float:
        if len(self._waiting) > len(self._retry_at):
            return 0.0
        return min(self._retry_at.values(), default=math.inf)

    def add(self, run_id: int, attempt: Attempt, event: RunEvent) -> None:
        update = self._update_of(run_id)
        update.attempts.append(attempt)
        update.request = None
        if attempt.run is not None and len(update.attempts) == 1 and not update.reports:
            # It is decided now, while the database is still working on the exchange before.
            update.request = MoveRequest(run_id, [event], attempt.run)
            update.request.decide(self._services.definitions, self._services.registry.guards)

    def add_report(self, run: Run, report: BodyReport) -> asyncio.Future[Move | None]:
        assert run.id is not None
        update, answer = self._update_of(run.id), asyncio.get_running_loop().create_future()
        update.reports.append((report, answer))
        update.request = None
        if not update.attempts and not update.refusals and len(update.reports) == 1:
            update.request = MoveRequest(run.id, [report], run)
            update.request.decide(self._services.definitions, self._services.registry.guards)
        return answer

    def add_due(self, run_ids: Iterable[int]) -> None:
        for run_id in run_ids:
            update = self._update_of(run_id)
            # What is due is only in the database, so no revision that this worker knows will do.
            update.request, update.refusals = None, max(update.refusals, 1)

    def retry_stuck(self, now: float) -> None:
        self.add_due(self._stuck.to_retry(now))

    def runs_to_skip(self, now: float) -> list[int]:
        """Those that maintenance need not find, since they will be tried again anyway."""
        if self._has_freed_stuck:
            # What held that run up may have held the others too, so they need not wait for their turns.
            self._stuck.forget_due(now)
            self._has_freed_stuck = False
        return [*self._stuck.ids, *self._retry_at]

    def take(self, most_runs: int, most_bytes: int, now: float) -> list[RunUpdate]:
        taken, size = [], 0
        for run_id, update in self._waiting.items():
            if self._retry_at.get(run_id, 0) <= now:
                taken.append(update)
                size += update.size
                if size > most_bytes or len(taken) >= most_runs:
                    break
        for update in taken:
            del self._waiting[update.run_id]
            self._retry_at.pop(update.run_id, None)
        return taken

    async def decide(self, updates: list[RunUpdate], connection: Queries, now: float) -> list[RunUpdate]:
        """Those that have a move to commit, in the order of their runs' ids. The rest are dealt with here."""
        services = self._services
        requests = [self._request_of(update) for update in updates]
        await plan(connection, services.definitions, services.registry.guards, requests)
        # This comes before anything is changed, since the updates are put back as they are if it fails.
        await self._say_why_runs_wait(requests, connection)
        ready = []
        for update, request in zip(updates, requests, strict=True):
            if request.stale_events or isinstance(request.error, NotFound):
                self._drop_stale_attempts(update, request)
            if request.move is not None and not is_idle(request.move):
                ready.append(update)
                continue
            update.answer_reports(None)
            if request.error is not None and not isinstance(request.error, NotFound):
                self._cannot_move(update, request.error, now)
            else:
                self._stuck.forget(update.run_id)
        return sorted(ready, key=attrgetter("run_id"))

    async def _say_why_runs_wait(self, requests: list[MoveRequest], connection: Queries) -> None:
        unmoved = [
            (run.id, run.revision, storable(str(error)))
            for request in requests
            if isinstance(error := request.error, NeedsOtherCode) and (run := request.run) is not None
        ]
        if unmoved:
            await connection.fetch(NOTE_WHY, *map(list, zip(*unmoved, strict=True)))

    def committed(self, update: RunUpdate) -> None:
        if update.run_id in self._stuck:
            self._stuck.forget(update.run_id)
            self._has_freed_stuck = True
        if update.request is None or (move := update.request.move) is None:
            return
        if move.progress.body is not None:
            update.answer_reports(move)
            self._services.bodies.moved(update.run_id, move)
        else:
            self._services.fan_outs.moved(update.run_id, move)

    def refused(self, update: RunUpdate, now: float) -> None:
        """The run had moved on, or somebody's transaction holds it. It is loaded and decided again."""
        is_quick = update.refusals <= QUICK_RETRIES
        self.put_back(update, None if is_quick else now + 0.001 * 2 ** min(update.refusals, 8))

    def put_back(self, update: RunUpdate, retry_at: float | None = None) -> None:
        is_stuck = update.refusals > MOST_RETRIES_WITHOUT_JOBS or update.run_id in self._stuck
        if is_stuck and not update.attempts and not update.reports and not update.timeouts:
            self._stuck.add(update.run_id, time.monotonic() + RETRY_HELD_AFTER)
            return
        waiting = self._update_of(update.run_id)
        waiting.attempts[:0], waiting.reports[:0] = update.attempts, update.reports
        waiting.request, waiting.refusals, waiting.timeouts = None, update.refusals + 1, update.timeouts
        waiting.failure = update.failure
        if retry_at is not None:
            self._retry_at[update.run_id] = retry_at

    def _update_of(self, run_id: int) -> RunUpdate:
        update = self._waiting.get(run_id)
        if update is None:
            update = self._waiting[run_id] = RunUpdate(run_id)
        return update

    def _request_of(self, update: RunUpdate) -> MoveRequest:
        if update.request is None:
            fan_out = None if update.refusals else self._services.fan_outs.by_run.get(update.run_id)
            events: list[RunEvent] = [each.event for each in update.attempts if each.event is not None]
            events += [report for report, _ in update.reports]
            if update.failure is not None and not events:
                events = [Fail(update.failure)]
            update.request = MoveRequest(update.run_id, events, fan_out.run if fan_out else None)
        return update.request

    def _drop_stale_attempts(self, update: RunUpdate, request: MoveRequest) -> None:
        """Their jobs were cancelled or taken back, or their run is gone."""
        stale = {id(event) for event in request.stale_events}
        attempts, update.attempts = update.attempts, []
        for attempt in attempts:
            if id(attempt.event) in stale or isinstance(request.error, NotFound):
                attempt.end_with(Outcome(attempt.job.id, attempt.claim.token, "cancelled"))
                self._settle_alone(attempt)
            else:
                update.attempts.append(attempt)

    def _cannot_move(self, update: RunUpdate, error: Exception, now: float) -> None:
        run_id = update.run_id
        if run_id not in self._stuck:
            log.error("Run %d can't be moved: %r", run_id, described(error), extra={"workflow_id": run_id})
        if not update.attempts:
            self._stuck.add(run_id, now + RETRY_UNMOVABLE_AFTER)
        attempts, update.attempts = update.attempts, []
        for attempt in attempts:
            if isinstance(error, NeedsOtherCode):
                failures.decline(attempt, error)
            else:
                failures.bury(attempt, f"Its run can't take its output: {described(error)}")
            if attempt.event is None:
                self._settle_alone(attempt)
            else:
                update.attempts.append(attempt)
        if update.attempts:
            self.put_back(update, now + 1)

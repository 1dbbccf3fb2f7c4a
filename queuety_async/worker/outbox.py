"""What a worker has to tell the database: its jobs' outcomes, and the moves that they make."""

import logging
import math
from collections import Counter, deque
from collections.abc import Iterable
from operator import attrgetter

from queuety_async.errors import NotFound, SchemaMismatch
from queuety_async.jobs.outcome import Outcome
from queuety_async.store.connections import Queries
from queuety_async.values import codec
from queuety_async.values.text import described
from queuety_async.worker.execution import Execution
from queuety_async.worker.failures import hook_spec
from queuety_async.worker.services import Services
from queuety_async.workflows.engine.events import JobEnded, RunEvent
from queuety_async.workflows.storage.commit import document, is_idle
from queuety_async.workflows.storage.planner import MoveRequest, plan

log = logging.getLogger("queuety")

MOST_BYTES = 8 * 1024 * 1024
MOST_JOBS = 2000
MOST_RUNS = 500
_in_order = attrgetter("job_id", "claim")


class Mail:
    """The ended jobs of one run. With none, the run only has something due."""

    __slots__ = ("errand", "jobs", "refusals", "run_id")

    def __init__(self, run_id: int) -> None:
        self.run_id = run_id
        self.jobs: list[Execution] = []
        self.errand: MoveRequest | None = None
        self.refusals = 0


class Parcel:
    """What goes in one exchange."""

    def __init__(self) -> None:
        self.completed: list[Execution] = []
        self.others: list[Execution] = []
        self.mail: list[Mail] = []

    @property
    def jobs(self) -> list[Execution]:
        return [*self.completed, *self.others, *(job for mail in self.mail for job in mail.jobs)]

    def arguments(self) -> tuple[object, ...]:
        """`done_ids` to `moves` of `queuety.exchange`."""
        completed = self.completed
        outcomes = [job.outcome for job in self.others if not job.is_settled]
        moves = [mail.errand.move for mail in self.mail if mail.errand and mail.errand.move]
        return (
            [job.job_id for job in completed] or None,
            [job.claim for job in completed] or None,
            [job.result for job in completed] or None,
            codec.dump(outcomes) if outcomes else None,
            codec.dump(document(moves)) if moves else None,
        )


class Outbox:
    def __init__(self, services: Services) -> None:
        self.claims: Counter[int] = Counter()
        """How many jobs of each claim are running or unsettled."""
        self.size = 0
        """The ended jobs that are unsettled."""
        self.most_at_once = MOST_JOBS
        self._services = services
        self._lone: deque[Execution] = deque()
        self._mail: dict[int, Mail] = {}
        self._resting: dict[int, float] = {}

    @property
    def is_empty(self) -> bool:
        return not self._lone and not self._mail

    @property
    def resting_jobs(self) -> int:
        return sum(len(self._mail[run_id].jobs) for run_id in self._resting)

    def ready_at(self) -> float:
        if self._lone or len(self._mail) > len(self._resting):
            return 0.0
        return min(self._resting.values(), default=math.inf)

    def add(self, job: Execution) -> None:
        self.size += 1
        if job.event is None or job.is_settled or job.workflow_id is None:
            self._lone.append(job)
            return
        mail = self._mail_for(job.workflow_id)
        mail.jobs.append(job)
        mail.errand = None
        if job.run is not None and len(mail.jobs) == 1:
            # Decided now, while the database works on the exchange before.
            mail.errand = MoveRequest(job.workflow_id, [job.event], job.run)
            mail.errand.decide(self._services.definitions, self._services.registry.guards)

    def wake(self, run_ids: Iterable[int]) -> None:
        for run_id in run_ids:
            mail = self._mail_for(run_id)
            mail.errand, mail.refusals = None, max(mail.refusals, 1)

    async def pack(self, parcel: Parcel, link: Queries, now: float) -> None:
        """Fill `parcel`. If this fails, `put_back` takes what is in it."""
        size = 0
        for run_id, mail in self._mail.items():
            if self._resting.get(run_id, 0) <= now:
                parcel.mail.append(mail)
                size += sum(
                    [
                        len((job.event and job.event.output) or "") + len((job.run and job.run.state) or "")
                        for job in mail.jobs
                    ]
                )
                if size > MOST_BYTES or len(parcel.mail) >= min(MOST_RUNS, self.most_at_once):
                    break
        for mail in parcel.mail:
            del self._mail[mail.run_id]
            self._resting.pop(mail.run_id, None)
        if parcel.mail:
            await self._decide(parcel, link, now)
        lone = self._lone
        for _ in range(
            min(len(lone), self.most_at_once - (len(parcel.mail) if self.most_at_once == 1 else 0))
        ):
            job = lone.popleft()
            if job.result is None or job.is_settled:
                parcel.others.append(job)
            else:
                parcel.completed.append(job)
                size += len(job.result)
                if size > MOST_BYTES:
                    break
        parcel.completed.sort(key=_in_order)
        parcel.others.sort(key=_in_order)

    def delivered(self, parcel: Parcel, moved: list[int | None], now: float) -> None:
        self._forget(parcel.completed)
        self._forget(parcel.others)
        fan_outs = self._services.fan_outs
        for mail, run_id in zip(parcel.mail, moved, strict=True):
            if not run_id:
                self._return(mail, now + (0.001 * 2 ** min(mail.refusals, 8) if mail.refusals > 2 else 0))
                continue
            if run_id in fan_outs and mail.errand and mail.errand.move:
                fan_outs[run_id].run = mail.errand.move.snapshot()
            self._forget(mail.jobs)

    def put_back(self, parcel: Parcel) -> None:
        """Outcomes are fenced, so sending one again that did arrive changes nothing."""
        self._lone.extendleft([*parcel.completed, *parcel.others])
        for mail in parcel.mail:
            self._return(mail, 0)

    def fail(self, parcel: Parcel, error: Exception) -> None:
        """The database refuses this very outcome, so the job fails with that error instead."""
        for job in parcel.jobs:
            _bury(job, f"Its outcome can't be stored: {described(error)}")

    async def _decide(self, parcel: Parcel, link: Queries, now: float) -> None:
        services = self._services
        for mail in parcel.mail:
            if mail.errand is None:
                fan_out = None if mail.refusals else services.fan_outs.get(mail.run_id)
                events: list[RunEvent] = [job.event for job in mail.jobs if job.event is not None]
                mail.errand = MoveRequest(mail.run_id, events, fan_out.run if fan_out else None)
        await plan(
            link,
            services.definitions,
            services.registry.guards,
            [mail.errand for mail in parcel.mail if mail.errand],
        )
        undecided, parcel.mail = sorted(parcel.mail, key=attrgetter("run_id")), []
        for mail in undecided:
            errand = mail.errand
            assert errand is not None
            if errand.stale_events or isinstance(errand.error, NotFound):
                self._release_stale(mail, errand)
            if errand.move is not None and not is_idle(errand.move):
                parcel.mail.append(mail)
            elif errand.error is not None and not isinstance(errand.error, NotFound):
                log.error(
                    "Run %d can't be moved: %r",
                    mail.run_id,
                    described(errand.error),
                    extra={"workflow_id": mail.run_id},
                )
                if not isinstance(errand.error, SchemaMismatch):
                    for job in mail.jobs:
                        _bury(job, f"Its run can't take its output: {described(errand.error)}")
                if mail.jobs:
                    self._return(mail, now + 1)

    def _release_stale(self, mail: Mail, errand: MoveRequest) -> None:
        stale = {id(event) for event in errand.stale_events}
        jobs, mail.jobs = mail.jobs, []
        for job in jobs:
            if id(job.event) in stale or isinstance(errand.error, NotFound):
                job.event, job.outcome = None, Outcome(job.job_id, job.claim, None, "cancelled")
                self._lone.append(job)
            else:
                mail.jobs.append(job)

    def _mail_for(self, run_id: int) -> Mail:
        mail = self._mail.get(run_id)
        if mail is None:
            mail = self._mail[run_id] = Mail(run_id)
        return mail

    def _return(self, refused: Mail, not_before: float) -> None:
        if not refused.jobs and refused.refusals > 6:
            return  # the next chores list it again
        mail = self._mail_for(refused.run_id)
        mail.jobs[:0], mail.errand, mail.refusals = refused.jobs, None, refused.refusals + 1
        if not_before:
            self._resting[refused.run_id] = not_before

    def _forget(self, jobs: list[Execution]) -> None:
        self.size -= len(jobs)
        claims = self.claims
        for claim, count in (
            Counter([job.claim for job in jobs]).items()
            if len(jobs) > 1
            else [(job.claim, 1) for job in jobs]
        ):
            claims[claim] -= count
            if not claims[claim]:
                del claims[claim]
        for job in jobs if self._services.fan_outs else ():
            if job.fan_out is not None and job.workflow_id is not None:
                self._services.leave_fan_out(job.workflow_id, job.fan_out)


def _bury(job: Execution, error: str) -> None:
    job.result = None
    job.outcome = Outcome(job.job_id, job.claim, None, "buried", error=error, hook=hook_spec(job.handler))
    if job.event is not None:
        job.event = JobEnded(job.outcome, job.epoch, job.index, job.cost_units, None, True)

"""Collect the attempts that have ended, and store their outcomes a batch at a time."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import Any, NamedTuple

import asyncpg
import msgspec

from queuety_async.durable.engine.report import BodyReport
from queuety_async.errors import Abort, DatabaseBusy
from queuety_async.store.connections import Queries
from queuety_async.store.packed_lists import pack_list
from queuety_async.store.transactions import HandlerTransactions
from queuety_async.values import codec
from queuety_async.values.text import described
from queuety_async.worker.alarm import Alarm
from queuety_async.worker.running import failures
from queuety_async.worker.running.attempt import Attempt, HeldJobs
from queuety_async.worker.running.services import Services
from queuety_async.worker.settling.run_updates import RunUpdate, RunUpdates
from queuety_async.workflows.engine.move import Move
from queuety_async.workflows.engine.run import Run
from queuety_async.workflows.storage.commit import document

MOST_BYTES = 8 * 1024 * 1024
MOST_JOBS = 2000
MOST_RUNS = 500
ADVANCE_OLDEST_CLAIM_EVERY = 1000
RETRY_REFUSED_AFTER = 1.0
MOST_TIMEOUTS = 3
GATHER_STORED_FOR = 0.02
BAD_VALUE_ERRORS = (
    asyncpg.DataError,
    asyncpg.IntegrityConstraintViolationError,
    asyncpg.ProgramLimitExceededError,
)
_job_order = attrgetter("job.id", "claim.token")


class SettleRequest(NamedTuple):
    """`queuety.settle_request`. Plain jobs that completed are most of the work, so their lists are packed."""

    completed_ids: str | None
    completed_claims: str | None
    completed_results: str | None
    stored_ids: list[int] | None
    outcomes: str | None
    moves: tuple[Any, ...] | None
    oldest_claim: int | None


class SettleReply(msgspec.Struct):
    """`queuety.settle_reply`."""

    moved_runs: list[int] | None
    woken_runs: list[int] | None
    added_jobs: list[int] | None


class Settler:
    """Sending an outcome twice is safe: it names its claim, and the first time ends that claim."""

    activity = "Storing outcomes"
    reply_column = "settled"

    def __init__(
        self,
        services: Services,
        connection: Queries,
        alarm: Alarm,
        all_held_jobs: Callable[[], HeldJobs],
        on_settled: Callable[[list[Attempt]], None],
    ) -> None:
        self.bytes_in_flight = 0
        self.leaves_nothing_to_claim = False
        """Whether the request that is being sent only ends runs, or makes them wait."""
        self._services = services
        self._connection = connection
        self._alarm = alarm
        self._all_held_jobs = all_held_jobs
        self._on_settled = on_settled
        self._plain: deque[Attempt] = deque()
        """The attempts that move no run."""
        self._postponed: deque[tuple[float, Attempt]] = deque()
        """Those of them that the database has refused, each with the time of its next try."""
        self._stored: list[Attempt] = []
        """The attempts whose own transactions have stored their outcomes. They still hold their slots."""
        self._stored_due_at = math.inf
        self._runs = RunUpdates(services, self._plain.append)
        self._plain_in_flight: list[Attempt] = []
        self._runs_in_flight: list[RunUpdate] = []
        self._unsettled = 0
        self._batch_size = MOST_JOBS
        self._settled_since_advance = 0

    @property
    def is_empty(self) -> bool:
        return not self._plain and not self._postponed and not self._stored and not self._runs

    @property
    def is_moving_runs(self) -> bool:
        return bool(self._runs_in_flight)

    def count_slots_held(self, most_postponed: int) -> int:
        """The attempts that will still be unsettled after the exchange that is being prepared.

        One that is postponed may wait long for somebody's transaction. Up to a point, it holds no slot.
        """
        if not self._unsettled:
            return 0
        in_flight = len(self._plain_in_flight) + sum([len(run.attempts) for run in self._runs_in_flight])
        postponed = len(self._postponed) + self._runs.count_postponed_attempts()
        return self._unsettled - in_flight - min(postponed, most_postponed)

    def held_jobs(self) -> Iterator[tuple[int, int]]:
        """The id and the claim's token of each job whose outcome is not known to be stored."""
        postponed = (attempt for _, attempt in self._postponed)
        for attempt in (
            *self._plain,
            *postponed,
            *self._stored,
            *self._runs.attempts(),
            *self._attempts_in_flight(),
        ):
            yield attempt.job.id, attempt.claim.token

    def add(self, attempt: Attempt) -> None:
        self._unsettled += 1
        if attempt.is_settled:
            self._add_stored(attempt)
        elif attempt.event is None or attempt.step is None:
            self._plain.append(attempt)
        else:
            self._runs.add(attempt.step.run_id, attempt, attempt.event)
        self._alarm.ring()

    def _add_stored(self, attempt: Attempt) -> None:
        """While handlers queue for transactions, a claim for each free slot would only add to the queue."""
        self._stored.append(attempt)
        is_queue_long = self._services.session.part(HandlerTransactions).waiting > len(self._stored)
        due_at = time.monotonic() + GATHER_STORED_FOR if is_queue_long else 0.0
        self._stored_due_at = min(self._stored_due_at, due_at)

    def add_report(self, run: Run, report: BodyReport) -> asyncio.Future[Move | None]:
        """Move a run for a body whose job goes on. The answer is `None` if there was no move to make."""
        self._alarm.ring()
        return self._runs.add_report(run, report)

    def add_due_runs(self, run_ids: Iterable[int], now: float) -> None:
        self._runs.add_due(run_ids)
        self._runs.retry_stuck(now)

    def runs_to_skip(self, now: float) -> list[int]:
        return self._runs.runs_to_skip(now)

    def due_at(self, now: float) -> float:
        if self._plain:
            return 0.0
        return min(
            self._runs.due_at(), self._stored_due_at, self._postponed[0][0] if self._postponed else math.inf
        )

    async def prepare(self, now: float) -> SettleRequest | None:
        if self._runs:
            self._runs_in_flight = self._runs.take(min(MOST_RUNS, self._batch_size), MOST_BYTES, now)
            self._runs_in_flight = await self._runs.decide(self._runs_in_flight, self._connection, now)
        self._take_plain(now)
        if not self._plain_in_flight and not self._runs_in_flight:
            return None
        ids, claims, results, stored, outcomes = [], [], [], [], []
        for attempt in self._plain_in_flight:
            if attempt.is_settled:
                if attempt.step is None:
                    stored.append(attempt.job.id)
            elif (result := attempt.result) is None:
                outcomes.append(attempt.outcome)
            else:
                ids.append(f"{attempt.job.id}")
                claims.append(f"{attempt.claim.token}")
                results.append(result)
        moves = [run.request.move for run in self._runs_in_flight if run.request and run.request.move]
        moves_row, moves_bytes = None, 0
        if moves:
            moves_document = document(moves)
            moves_row, moves_bytes = moves_document.as_row()
            self.leaves_nothing_to_claim = not self._plain_in_flight and not moves_document.may_add_jobs
        request = SettleRequest(
            completed_ids=pack_list(ids) or None,
            completed_claims=pack_list(claims) or None,
            completed_results=pack_list(results) or None,
            stored_ids=stored or None,
            outcomes=codec.dump(outcomes) if outcomes else None,
            moves=moves_row,
            oldest_claim=self._oldest_claim_if_due(),
        )
        self.bytes_in_flight += len(request.outcomes or "") + moves_bytes
        return request

    def receive(self, reply: Any, now: float) -> None:
        answer = SettleReply(*reply)
        settled, runs = self._end_flight()
        moved = set(answer.moved_runs or ())
        for run in runs:
            if run.run_id in moved:
                self._runs.committed(run)
                settled += run.attempts
            else:
                self._runs.refused(run, now)
        self._runs.add_due(answer.woken_runs or ())
        self._unsettled -= len(settled)
        self._settled_since_advance += len(settled)
        self._batch_size = min(MOST_JOBS, self._batch_size * 2)
        if (fan_outs := self._services.fan_outs).by_run:
            fan_outs.leave([attempt.fan_out for attempt in settled if attempt.fan_out is not None])
        self._on_settled(settled)

    def undo(self, own_error: Exception | None) -> None:
        """If the database refused the batch, halve it until the outcome that it refuses is alone."""
        plain, runs = self._end_flight()
        if own_error is not None:
            self._batch_size = max(1, (len(plain) + len(runs)) // 2)
            if len(plain) + len(runs) == 1:
                self._refused_alone(plain, runs, own_error)
                return
        self._plain.extendleft(plain)
        for run in runs:
            self._runs.put_back(run)

    def _refused_alone(self, plain: list[Attempt], runs: list[RunUpdate], error: Exception) -> None:
        """Only a fault in the outcome itself fails its job. After any other error it waits for a new try."""
        is_hopeless = isinstance(error, BAD_VALUE_ERRORS)
        for run in runs:
            # A move waits for no lock, so one that keeps running out of time is too large for this server.
            run.timeouts += isinstance(error, DatabaseBusy)
            is_hopeless = is_hopeless or run.timeouts >= MOST_TIMEOUTS
        if is_hopeless:
            for run in runs:
                for _, answer in run.reports:
                    if not answer.done():
                        answer.set_exception(Abort(f"Its record can't be stored: {described(error)}"))
                run.reports = []
            for attempt in (*plain, *(attempt for run in runs for attempt in run.attempts)):
                failures.bury(attempt, f"Its outcome can't be stored: {described(error)}")
            for run in runs:
                run.failure = f"Its next step can't be stored: {described(error)}"
        retry_at = time.monotonic() + RETRY_REFUSED_AFTER
        self._postponed += [(retry_at, attempt) for attempt in plain]
        for run in runs:
            self._runs.put_back(run, retry_at)

    def _take_plain(self, now: float) -> None:
        plain, taken = self._plain, self._plain_in_flight
        while self._postponed and self._postponed[0][0] <= now:
            plain.append(self._postponed.popleft()[1])
        plain += self._stored
        self._stored, self._stored_due_at = [], math.inf
        size = 0
        for _ in range(min(len(plain), self._batch_size - len(self._runs_in_flight))):
            taken.append(attempt := plain.popleft())
            size += len(attempt.result or "")
            if size > MOST_BYTES:
                break
        taken.sort(key=_job_order)
        self.bytes_in_flight = size

    def _oldest_claim_if_due(self) -> int | None:
        """The view `active_jobs` starts at this claim, and so skips the index entries of finished jobs."""
        if self._settled_since_advance < ADVANCE_OLDEST_CLAIM_EVERY:
            return None
        self._settled_since_advance = 0
        return min(self._all_held_jobs().claims, default=None)

    def _attempts_in_flight(self) -> list[Attempt]:
        return [*self._plain_in_flight, *(each for run in self._runs_in_flight for each in run.attempts)]

    def _end_flight(self) -> tuple[list[Attempt], list[RunUpdate]]:
        flight = self._plain_in_flight, self._runs_in_flight
        self.leaves_nothing_to_claim = False
        self._plain_in_flight, self._runs_in_flight, self.bytes_in_flight = [], [], 0
        return flight

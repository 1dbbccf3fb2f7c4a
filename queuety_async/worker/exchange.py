"""A worker's one loop: send the outcomes that it has, and get as many jobs as it has room for."""

import asyncio
import logging
import math
import os
import socket
import time
from datetime import timedelta
from typing import Any

import asyncpg

from queuety_async.errors import DatabaseUnavailable
from queuety_async.memory.headroom import Headroom, Offer
from queuety_async.memory.profile import Profile
from queuety_async.schedules.schedule import Schedules
from queuety_async.store.connections import DedicatedConnection
from queuety_async.store.listener import POLL
from queuety_async.values import codec
from queuety_async.values.text import described
from queuety_async.worker.execution import Execution
from queuety_async.worker.lease import Lease
from queuety_async.worker.maintenance import Maintenance
from queuety_async.worker.outbox import MOST_JOBS, Outbox, Parcel
from queuety_async.worker.reports import Report, read_report
from queuety_async.worker.runner import Runner
from queuety_async.worker.services import Services
from queuety_async.worker.settings import WorkerSettings
from queuety_async.worker.sharing import Sharing
from queuety_async.worker.walk import Walk

log = logging.getLogger("queuety")

REGISTER = """
INSERT INTO queuety.workers (
    host, pid, queues, handlers, concurrency, lease, lease_until, backend_pid, claim_floor)
VALUES ($1, $2, $3, $4, $5, $6, queuety.now() + $6, pg_backend_pid(), nextval('queuety.claims')) RETURNING id
"""
RESUME = "SELECT queuety.resume_worker($1, $2)"
EXCHANGE = f"SELECT * FROM queuety.exchange({', '.join(f'${n}' for n in range(1, 21))})"
PASSING_ERRORS = (asyncpg.TransactionRollbackError, asyncpg.LockNotAvailableError, asyncpg.QueryCanceledError)
BAD_VALUE_ERRORS = (
    asyncpg.DataError,
    asyncpg.IntegrityConstraintViolationError,
    asyncpg.ProgramLimitExceededError,
)
WORTH_OVERLAPPING = 32
FLOOR_EVERY = 1000
PROFILES_EVERY = 5.0


class Exchange:
    def __init__(
        self, services: Services, schedules: Schedules, settings: WorkerSettings, retention: float | None
    ) -> None:
        self.settings = settings
        self.dedicated = DedicatedConnection(services.session.address)
        self.headroom = Headroom(
            settings.concurrency,
            settings.max_memory_mb and settings.max_memory_mb << 20,
            settings.memory_headroom_mb << 20,
            settings.system_memory_headroom_mb << 20 if settings.system_memory_awareness else None,
        )
        self.outbox = Outbox(services)
        self.runner = Runner(services, self.headroom, settings.concurrency, self._ended)
        self.lease = Lease(services.session.address, settings.lease, self.runner.last_deadline)
        self.maintenance = Maintenance(services, schedules, retention, self.hurry_chores)
        self.is_claiming = True
        self.is_replaceable = False
        self.last_start: float | None = None
        """In `once()`: the time by which jobs must be expected to have ended."""
        self.starting = 0
        """Jobs that are claimed, and start as soon as the loop turns."""
        self._services = services
        self._schedules = schedules
        self._walk = Walk()
        self._sharing = Sharing(services.session)
        self._names: list[str] = []
        self._connection: int | None = None
        self._steady_since: float | None = None
        self._claim_at = self._chores_at = self._report_at = self._profiles_at = 0.0
        self._is_sending = self._has_more_due = False
        self._floor_at = 0
        self._last_claim = 0
        self._failures = 0
        self._sleep: asyncio.Future[None] | None = None
        self._in_vain_after: int | None = None

    @property
    def found_nothing(self) -> bool:
        """Whether the last exchange did the chores and found nothing anywhere, with no maintenance since."""
        return self._in_vain_after == self.maintenance.finished

    def hear(self, hint: str | None) -> None:
        kind, detail, sender = (hint or "j 0 0").split()
        if kind == "t":
            self.hurry_chores(float(detail))
        elif int(sender) != self.lease.worker_id and (
            kind == "j" or self._sharing.is_blocked or self._is_sending
        ):
            self._walk.news(int(detail) if kind == "j" else None)
            self.hurry_claim()
        if hint is None:
            self.hurry_chores()

    def hurry_claim(self, within: float = 0) -> None:
        self._claim_at = min(self._claim_at, time.monotonic() + within if within else 0)
        self.wake()

    def hurry_chores(self, within: float = 0) -> None:
        self._chores_at = min(self._chores_at, time.monotonic() + within if within else 0)
        self.wake()

    def wake(self) -> None:
        if self._sleep is not None and not self._sleep.done():
            self._sleep.set_result(None)

    async def connect(self) -> None:
        """Register, or go on as the same worker after a lost connection."""
        await self._publish()
        if self.lease.worker_id:
            [(self._connection,)] = await self.dedicated.fetch(
                RESUME, self.lease.worker_id, list(self.outbox.claims)
            )
            self._steady_since = time.monotonic()
            if self._connection is not None:
                return
            log.warning(
                "Worker %d lost its lease, so its jobs were taken back. It starts afresh.",
                self.lease.worker_id,
            )
            self.runner.stop("release")
        asked_at, settings = time.monotonic(), self.settings
        [(worker_id,)] = await self.dedicated.fetch(
            REGISTER,
            socket.gethostname(),
            os.getpid(),
            settings.queues,
            self._names,
            settings.concurrency,
            timedelta(seconds=settings.lease),
        )
        self.lease.granted(worker_id, asked_at)
        self._connection = 0

    async def turn(self) -> None:
        """Make an exchange, or wait until one may be due. No timer waits for a batch to fill."""
        now = time.monotonic()
        due = min(self.outbox.ready_at(), self._chores_at, self._claim_at if self._room(0, now) else math.inf)
        if due > now:
            loop = asyncio.get_running_loop()
            self._sleep = loop.create_future()
            timer = loop.call_later(due - now, self.wake)
            try:
                await self._sleep
            finally:
                timer.cancel()
            return
        parcel = Parcel()
        self._in_vain_after = None
        try:
            if self._connection is None:
                await self.connect()
            elif len(self._names) != len(self._services.registry.handlers):
                await self._publish()
            await self.outbox.pack(parcel, self.dedicated, now)
            await self._send(parcel, time.monotonic())
        except (DatabaseUnavailable, asyncpg.PostgresError) as error:
            await self._recover(parcel, error)

    async def _publish(self) -> None:
        registry, session = self._services.registry, self._services.session
        handlers = list(registry.handlers.values())
        await registry.publish(session)
        await self._schedules.publish(session)
        for handler in handlers[len(self._names) :]:
            self.headroom.profiles[handler.name] = Profile(handler.name, handler.memory_bytes)
            self._names.append(handler.name)
        self._chores_at = self._report_at = self._profiles_at = 0

    def _room(self, leaving: int, now: float) -> int:
        """`leaving` ended jobs are about to be settled."""
        settings, outbox = self.settings, self.outbox
        if not self.is_claiming or not self.lease.holds(now):
            return 0
        # Outcomes that wait for a run which someone else has locked take no slot, up to a point.
        unsettled = outbox.size - leaving - min(outbox.resting_jobs, max(1000, settings.concurrency))
        room = settings.concurrency - len(self.runner.running) - self.starting - unsettled
        if settings.max_jobs is not None:
            room = min(room, settings.max_jobs - self.runner.started - self.starting)
        # With half at a time, handlers run while the database works on the other half.
        return max(0, min(room, max(32, (settings.concurrency + 1) // 2), 1000))

    async def _send(self, parcel: Parcel, now: float) -> None:
        is_first = not self._profiles_at
        chores = self._chores(now) if now >= self._chores_at or (self._has_more_due and parcel.mail) else None
        seconds_left = None if self.last_start is None else self.last_start - now
        # The first exchange only fetches the profiles that the claims go by.
        room = 0 if is_first else self._room(len(parcel.jobs), now)
        is_idle = not self.runner.running and not self.starting
        offer = self.headroom.offer(room, is_idle, seconds_left, now) if room else Offer(0)
        if self.is_replaceable and self.runner.started and self.headroom.is_exhausted(is_idle):
            if self.is_claiming:
                log.info("The worker has reached max_memory_mb, so it drains.")
            self.is_claiming, offer = False, Offer(0)
        floor = None
        if self.runner.started >= self._floor_at + FLOOR_EVERY:
            self._floor_at, floor = self.runner.started, min(self.outbox.claims, default=self._last_claim)
        arguments = parcel.arguments()
        self._claim_at = now + POLL if room else 0
        self.dedicated.timeout = (
            max(20, self.settings.lease)
            + sum(len(text) for text in arguments[3:5] if isinstance(text, str)) / 200_000
        )
        self._is_sending, maintained = True, self.maintenance.finished
        try:
            rows = await self.dedicated.fetch(
                EXCHANGE, self.lease.worker_id, self._connection, floor, *arguments, chores,
                offer.room, self.settings.queues, self._names, offer.caps, offer.needs, offer.memory,
                not self.runner.suspects and not self.starting, self._sharing.is_patient,
                *self._walk.arguments(now),
            )  # fmt: skip
        finally:
            self._is_sending = False
        claimed = [row for row in rows if row[0] is not None]
        report = read_report([row[2] for row in rows if row[0] is None])
        if report.is_gone:
            self.outbox.put_back(parcel)
            self._connection, self._claim_at = None, 0
            return
        began, now = now, time.monotonic()
        self._failures = 0
        if self.outbox.is_empty:
            self.outbox.most_at_once = MOST_JOBS
        self._sharing.freed([job.footprint for job in parcel.jobs])
        self.outbox.delivered(parcel, report.moved, now)
        self.outbox.wake(report.woken or ())
        if report.chores_at is not None:
            self._after_chores(report, now)
        has_more = report.claim is not None and self._after_claim(report, claimed, offer, began, now)
        is_settled = (
            report.chores_at is not None and (report.due_in is None or report.due_in > 0) and not report.due
        )
        if report.gave_way:
            self.hurry_claim(self._sharing.give_way())
            return
        self._sharing.pass_on([row[7] for row in claimed], self.lease.worker_id)
        if is_settled and report.claim is not None and not claimed and not has_more:
            self._in_vain_after = maintained

    def _after_claim(
        self, report: Report, claimed: list[Any], offer: Offer, began: float, now: float
    ) -> bool:
        assert report.claim is not None
        self._last_claim, self._sharing.is_blocked = report.claim, report.blocked
        if claimed:
            self.outbox.claims[report.claim] = len(claimed)
            self._walk.news()
            if len(claimed) >= WORTH_OVERLAPPING and self.is_claiming and self._are_light(claimed, offer):
                # The next exchange is sent first, so that the database works while these are started.
                self.starting += len(claimed)
                asyncio.get_running_loop().call_soon(self._start, claimed, report, len(claimed))
            else:
                self._start(claimed, report, 0)
        has_more = not report.gave_way and (self._walk.learn(report, now) or report.again)
        if len(claimed) == offer.room or (claimed and report.deferred):
            self.hurry_claim()
        elif has_more:
            self.hurry_claim(0 if claimed else now - began)
        if report.frees_in is not None:
            self.hurry_claim(max(report.frees_in, 0.001))
        return has_more

    def _are_light(self, claimed: list[Any], offer: Offer) -> bool:
        """Whether the next offer can do without counting these jobs."""
        profiles = self.headroom.profiles
        return offer.needs is None and all(profiles[name].is_known for name in {row[1] for row in claimed})

    def _start(self, claimed: list[Any], report: Report, counted: int) -> None:
        assert report.claim is not None
        self.starting -= counted
        self.runner.start(claimed, report.claim, self.lease.worker_id, report.now)
        if not self.lease.holds(time.monotonic()) or not self.is_claiming:
            self.runner.stop("release", {row[0] for row in claimed})

    def _chores(self, now: float) -> str:
        self._chores_at = now + POLL
        steady_for = None if self._steady_since is None else now - self._steady_since
        chores: dict[str, Any] = {"steady_for": steady_for, "schedules": list(self._schedules.declared)}
        if now >= self._report_at:
            self._report_at = now + POLL * 0.9
            self._walk.news()
            status = "working" if self.is_claiming else "draining"
            chores["report"] = {
                "status": status,
                "memory_bytes": self.headroom.rss,
                "deferrals": self.headroom.deferrals,
            }
            reports = [profile.take_report() for profile in self.headroom.profiles.values()]
            if any(reports):
                chores["stats"] = [report for report in reports if report]
            if now >= self._profiles_at:
                chores["wants_profiles"] = True
        return codec.dump(chores)

    def report_now(self) -> None:
        self._report_at = 0
        self.hurry_chores()

    def _after_chores(self, report: Report, now: float) -> None:
        assert report.chores_at is not None
        if report.profiles is not None:
            self._profiles_at = now + PROFILES_EVERY
            for name, profile in self.headroom.profiles.items():
                profile.adopt(*report.profiles.get(name, (None, None)))
        self._has_more_due = len(report.due) >= 500
        self.outbox.wake(report.due)
        if report.stopped:
            self.runner.stop("cancelled", set(report.stopped))
        self.runner.stop_overdue(report.chores_at)
        if report.due_in is not None:
            self.hurry_chores(max(report.due_in, 0.002))
        if self.is_claiming:
            self.maintenance.see_to(report)

    def _ended(self, job: Execution) -> None:
        self.outbox.add(job)
        if self._sleep is not None and not self._sleep.done():
            self._sleep.set_result(None)

    async def _recover(self, parcel: Parcel, error: Exception) -> None:
        self._failures += 1
        self._claim_at = self._chores_at = 0
        if isinstance(error, BAD_VALUE_ERRORS):
            # One outcome must not hold up the rest, so they go singly until it is found.
            if self.outbox.most_at_once == 1:
                self.outbox.fail(parcel, error)
            self.outbox.most_at_once = 1
        self.outbox.put_back(parcel)
        if isinstance(error, DatabaseUnavailable):
            self._connection = None
        if self._failures % 30 == 0 or (self._failures == 1 and not isinstance(error, PASSING_ERRORS)):
            log.warning("An exchange failed, and will be tried again: %s", described(error))
        await asyncio.sleep(min(POLL, 0.01 * 2 ** min(self._failures, 10), self.settings.lease / 8))
